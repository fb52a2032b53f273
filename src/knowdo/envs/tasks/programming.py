"""Services, servers, repositories and queues of an invented company."""

from knowdo.envs.tasks.tools import CALCULATOR, CONVERTER, Gauge, Kind, Link, Lookup, chain, parallel, single

# fmt: off
SERVICE = Kind("service", "the {} service",
    "auth, billing, search, checkout, mailer, catalog, gateway, profile, upload, payments, reports, chat")
SERVER = Kind("server", "server {}",
    "Atlas, Boreas, Castor, Draco, Echo, Fornax, Gemini, Hydra, Indus, Janus, Lyra, Mensa")
REPO = Kind("repo", "our {} repo",
    "parser, website, mobile, backend, installer, compiler, dashboard, scheduler, plugins, editor, "
    "router, sdk")
QUEUE = Kind("queue", "the {} queue",
    "email, export, import, thumbnail, invoice, backup, webhook, indexing, cleanup, audit, video, refund")
PHRASE = Kind("status_text", "{}",
    "Bad Request, Unauthorized, Forbidden, Not Found, Too Many Requests, Internal Server Error, Bad Gateway, "
    "Service Unavailable")
STATUS = Kind("code", "HTTP {}", "400, 401, 403, 404, 429, 500, 502, 503")

LATENCY = Gauge("service_latency", "Get a service's current latency.", SERVICE,
    "the latency of {}", "{} ms", 130, 480)
DISK = Gauge("free_disk", "Get a server's current free disk space.", SERVER,
    "the free disk space on {}", "{} GB", 210, 780)
BACKLOG = Gauge("server_backlog", "Get a server's current backlog of work.", SERVER,
    "the backlog on {}", "{} hours", 23, 98)
ISSUES = Gauge("open_issues", "Get a repo's current number of open issues.", REPO,
    "{}'s open issue count", "{}", 130, 680)
BUILD = Gauge("build_time", "Get a repo's current build time.", REPO,
    "the build time of {}", "{} minutes", 22, 79)
JOBS = Gauge("queue_length", "Get the current number of jobs in a queue.", QUEUE,
    "{}'s job count", "{}", 130, 680)
ERRORS = Gauge("error_count", "Count currently unresolved errors with an HTTP status code.", STATUS,
    "the count of unresolved {} errors", "{}", 130, 680)

CODE_OF = Lookup("http_status_code", "Look up the HTTP code for a status text.", PHRASE, STATUS, '"{}"')
FAILING = Link("failing_status", "Get the HTTP status a service is failing with.", SERVICE, STATUS,
    "{} is failing with {}", "{}'s failure status", CODE_OF)
HOST = Link("service_host", "Get the server that currently hosts a service.", SERVICE, SERVER,
    "{} runs on {}", "{}'s host")
BUILDING = Link("repo_being_built", "Get the repo that a server is building now.", SERVER, REPO,
    "{} is building {}", "the repo that {} is building")
DRAINING = Link("assigned_queue", "Get the queue that a server is working on now.", SERVER, QUEUE,
    "{} is working on {}", "the queue that {} is working on")

FAMILIES = (
    single("latency-budget", LATENCY, "n - x",
        "Our latency budget is {n:600-900/100} ms. How many milliseconds does {a} have to spare now?"),
    single("timeout-in-seconds", LATENCY, "x / 1000",
        "A config file takes seconds. What is the current latency of {a} in seconds?", CONVERTER),
    single("after-backup", DISK, "x - n",
        "If I copy a {n:40-150/10} GB backup to {a} now, how many gigabytes stay free?"),
    single("backlog-in-minutes", BACKLOG, "x * 60",
        "The scheduler counts in minutes. How long is the backlog on {a} now, in that unit?", CONVERTER),
    single("triage", ISSUES, "x - n + m",
        "If we now close {n:50-100/50} issues in {a} and file {m:3-9} new ones, how many will be open?"),
    single("serial-builds", BUILD, "x * n",
        "How many minutes would {n:3-6} back-to-back builds of {a} take at the current build time?"),
    single("drain-time", JOBS, "x * 2",
        "At two seconds a job, how many seconds does one worker need for the jobs now in {a}?"),
    single("last-index", JOBS, "x - 1",
        "If I load the jobs now in {a} into a Python list, what is the highest valid index?"),
    single("disk-quota", DISK, "x / 10",
        "Logs may use a tenth of the free disk space. How many gigabytes is that on {a} now?"),

    parallel("proxy-and-cache", (LATENCY, "x + n"), (LATENCY, "x / 2"),
        "In milliseconds, what is the latency of {a} plus a {n:20-60/10} ms proxy hop, and half the latency "
        "of {b}?"),
    parallel("close-and-rebuild", (ISSUES, "x - n"), (BUILD, "x * 2"),
        "How many issues stay open in {a} if I close {n:20-60/10}, and how many minutes does building {b} "
        "twice in a row take?"),
    parallel("dashboard-units", (LATENCY, "x / 1000"), (BACKLOG, "x * 60"),
        "Give the latency of {a} in seconds and the backlog on {b} in minutes.", CONVERTER),
    parallel("free-and-fill", (DISK, "x + n"), (DISK, "x - m"),
        "How much space is free on {a} after deleting {n:20-90/10} GB, and on {b} after writing "
        "{m:100-150/10} GB?"),
    parallel("two-limits", (JOBS, "1000 - x"), (BACKLOG, "n - x"),
        "How many more jobs fit in {a} if it holds 1,000, and how far is {b}'s backlog below "
        "{n:120-200/20} hours?"),
    parallel("enqueue-and-triple", (JOBS, "x + n"), (JOBS, "x * 3"),
        "How long is {a} if I add {n:25-75/25} jobs, and how long is {b} if it triples?"),
    parallel("build-seconds-and-calls", (BUILD, "x * 60"), (LATENCY, "x * 10"),
        "How many seconds does a build of {a} take, and how many milliseconds do 10 sequential calls to {b} "
        "take?", CONVERTER),
    parallel("bounty-and-partitions", (ISSUES, "x * 100"), (DISK, "x / 2"),
        "What would a $100 bounty on each open issue in {a} cost, and how many gigabytes is half the free "
        "space on {b}?"),
    parallel("deploy-and-backlog", (BUILD, "x + n"), (JOBS, "x - m"),
        "How many minutes is a build of {a} plus a {n:5-15/5}-minute deploy, and how many jobs remain in {b} "
        "if I cancel {m:30-90/10}?"),

    chain("alert-threshold", FAILING, ERRORS, "n - x",
        "How far below our limit of {n:750-950/50} is the count of unresolved errors with {a}?"),
    chain("room-for-image", HOST, DISK, "x - n",
        "How many gigabytes stay free after I pull a {n:15-45/5} GB image onto {a}?"),
    chain("replay-errors", FAILING, ERRORS, "x * 2",
        "How many replays does it take to replay every unresolved error with {a} twice?"),
    chain("extra-days", HOST, BACKLOG, "x + 48",
        "If I add two days of round-the-clock work, how many hours is the backlog on {a}?"),
    chain("resolve-errors", FAILING, ERRORS, "x - n",
        "If I resolve {n:30-90/10} errors with {a}, how many stay unresolved?"),
    chain("build-bill", BUILDING, BUILD, "x * n",
        "Runners cost {n:3-8} cents a minute. How many cents does one build of {a} cost?", CALCULATOR),
    chain("queue-memory", DRAINING, JOBS, "x * 8",
        "With a one-byte flag for each job in {a}, how many bits do the flags take?", CONVERTER),
    chain("merge-trackers", BUILDING, ISSUES, "x + n",
        "If I move {n:30-90/10} more open issues into {a}, how many will it have?"),
    chain("log-lines", FAILING, ERRORS, "x * 10",
        "At 10 lines each, how many lines would list all unresolved errors with {a}?"),
)
