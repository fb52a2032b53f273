"""The content of the tools probe's generated tasks, in four domains.

Each domain lists its kinds of subject, the tools that read them, and 27 families of questions: nine with one
call, nine with two parallel calls, and nine in which one call leads to the next.
"""

from knowdo.envs.tasks.tools import (
    CALCULATOR,
    CONVERTER,
    Gauge,
    Link,
    Lookup,
    SubjectKind,
    chain,
    parallel,
    single,
)

# fmt: off

# Shares, funds, accounts and banks. The firms are invented, so that no model knows their figures.

COMPANY = SubjectKind("company", "{}",
    "Avenor, Brixel, Corvane, Daltrex, Elmora, Fenwix, Galdor, Halvia, Ivrona, Jovent, Kelmar, Lumetra")
CLIENT = SubjectKind("client", "{}",
    "Alice, Bruno, Chloe, Dmitri, Elena, Farid, Greta, Hugo, Ingrid, Jamal, Keiko, Liam")
FUND = SubjectKind("fund", "the {} fund",
    "Alder, Birch, Cedar, Elm, Hazel, Juniper, Larch, Maple, Oak, Pine, Rowan, Willow")
BANK = SubjectKind("bank", "{} Bank",
    "Ashby, Belmar, Colton, Dunmore, Everly, Farrow, Granby, Holt, Irwin, Kendal, Linton, Marlow")
CURRENCY_COUNTRY = SubjectKind("country", "{}",
    "Japan, Germany, India, Mexico, Switzerland, China, Russia, Thailand")
CURRENCY = SubjectKind("currency", "{}",
    "yen/JPY, euros/EUR, rupees/INR, pesos/MXN, francs/CHF, yuan/CNY/RMB/renminbi, rubles/roubles/RUB, "
    "baht/THB")

PRICE = Gauge("share_price", "Get a company's current share price.", COMPANY,
    "the share price of {}", "${}", 23, 98)
BALANCE = Gauge("account_balance", "Get a client's current account balance.", CLIENT,
    "{}'s account balance", "${}", 310, 890)
DEBT = Gauge("card_debt", "Get a client's current card debt.", CLIENT,
    "{}'s card debt", "${}", 210, 690)
UNIT = Gauge("fund_price", "Get a fund's current unit price.", FUND,
    "the unit price of {}", "${}", 23, 98)
RATE = Gauge("loan_rate", "Get a bank's current loan rate.", BANK,
    "the loan rate at {}", "{} basis points", 310, 890)
FEE = Gauge("transfer_fee", "Get our current fee for transfers in a currency.", CURRENCY,
    "our fee for a transfer in {}", "${}", 23, 89)

CURRENCY_OF = Lookup("country_currency", "Look up a country's currency.", CURRENCY_COUNTRY, CURRENCY,
    "the currency of {}")
HOLDING = Link("largest_holding", "Get the company that is a client's largest holding.", CLIENT, COMPANY,
    "{}'s largest holding is {}", "{}'s largest holding")
LENDER = Link("company_lender", "Get the bank a company currently borrows from.", COMPANY, BANK,
    "{} borrows from {}", "{}'s lender")
PENSION = Link("pension_fund", "Get the fund that holds a client's pension.", CLIENT, FUND,
    "{}'s pension is in {}", "{}'s pension fund")
BILLING = Link("billing_currency", "Get the currency a client is currently billed in.", CLIENT, CURRENCY,
    "{} is billed in {}", "{}'s billing currency", CURRENCY_OF)

_FINANCE = (
    single("share-cost", PRICE, "x * n",
        "What would {n:3-9} shares of {a} cost at the current price?"),
    single("price-target", PRICE, "n - x",
        "I will sell {a} at ${n:130-190/5} a share. How many dollars does it still have to rise?"),
    single("price-in-cents", PRICE, "x * 100",
        "My ledger is kept in cents. What is one share of {a} worth in cents now?", CONVERTER),
    single("after-rent", BALANCE, "x - n",
        "If ${n:110-250/10} in rent leaves {a}'s account now, what balance remains?"),
    single("minimum-payment", DEBT, "x / 10",
        "The minimum payment is 10% of the card debt. What is {a}'s minimum payment now?"),
    single("fund-order", UNIT, "x * 10 + n",
        "What would I pay now for 10 units of {a}, including a flat ${n:5-9} commission?"),
    single("rate-in-percent", RATE, "x / 100",
        "What is the current loan rate at {a}, expressed as a percentage?", CONVERTER),
    single("stock-split", PRICE, "x / 2",
        "If {a} split its stock two-for-one now, what would each new share be worth?"),
    single("two-deposits", BALANCE, "x + 2 * n",
        "If {a} makes two deposits of ${n:20-90/10} each now, what will the account balance be?"),

    parallel("two-orders", (PRICE, "x * n"), (PRICE, "x * 10"),
        "Price two separate orders for me: {n:3-6} shares of {a}, and 10 shares of {b}."),
    parallel("deposit-and-repay", (BALANCE, "x + n"), (DEBT, "x - m"),
        "What is {a}'s balance after a ${n:20-90/10} deposit, and {b}'s card debt after repaying "
        "${m:100-150/10}?"),
    parallel("bid-and-units", (PRICE, "x - n"), (UNIT, "x * m"),
        "What bid is ${n:3-9} below the share price of {a}, and what do {m:3-6} units of {b} cost?"),
    parallel("percent-and-cents", (RATE, "x / 100"), (UNIT, "x * 100"),
        "Give the loan rate at {a} in percent and the unit price of {b} in cents.", CONVERTER),
    parallel("hike-and-cut", (RATE, "x + n"), (RATE, "x - m"),
        "In basis points, what is {a}'s loan rate after a rise of {n:25-75/25}, and {b}'s after a cut of "
        "{m:50-100/50}?"),
    parallel("credit-and-goal", (DEBT, "n - x"), (BALANCE, "1000 - x"),
        "How far is {a}'s card debt below the ${n:800-900/50} limit, and how far is {b}'s balance below "
        "$1,000?"),
    parallel("halve-and-double", (DEBT, "x / 2"), (PRICE, "x * 2"),
        "How much would clear half of {a}'s card debt, and what would a share of {b} cost if it doubled?"),
    parallel("gift-and-fee", (BALANCE, "x / 10"), (BALANCE, "x - n"),
        "How much is a tenth of {a}'s balance, and what is left of {b}'s after a ${n:15-45/5} fee?"),
    parallel("redeem-and-charge", (UNIT, "x * 100"), (DEBT, "x + n"),
        "What are 100 units of {a} worth, and what is {b}'s card debt after a new ${n:30-90/10} purchase?"),

    chain("top-up-holding", HOLDING, PRICE, "x * n",
        "What would it cost to buy {n:3-9} more shares of {a}?"),
    chain("stop-loss", HOLDING, PRICE, "x - n",
        "I want a stop-loss ${n:4-12} below the share price of {a}. At what price is that?"),
    chain("batch-of-transfers", BILLING, FEE, "x * n",
        "What do our fees come to for {n:3-7} transfers in {a}?"),
    chain("risk-premium", LENDER, RATE, "x + n",
        "In basis points, what is the loan rate at {a} plus a premium of {n:50-150/25}?"),
    chain("half-price-transfer", BILLING, FEE, "x / 2",
        "With a 50% discount, what is our fee for a transfer in {a}?"),
    chain("lender-percentage", LENDER, RATE, "x / 100",
        "A report needs the loan rate at {a} as a percentage. What is it?", CONVERTER),
    chain("express-transfer", BILLING, FEE, "x + n",
        "Express service adds ${n:15-40/5} to our fee. What is the fee for an express transfer in {a}?"),
    chain("pension-change", PENSION, UNIT, "n - 2 * x",
        "If I buy two units of {a} out of ${n:300-500/100}, how much money do I have left?", CALCULATOR),
    chain("pension-value", PENSION, UNIT, "x * 1000",
        "What is a block of 1,000 units in {a} worth?"),
)

# Rivers, passes, ports and cities. Only the capitals are real, and their figures are private.

RIVER = SubjectKind("river", "the {} River",
    "Arlen, Brenna, Corrin, Dovan, Eskel, Farra, Glenna, Harve, Isken, Jorra, Kelve, Lorne")
PASS = SubjectKind("mountain_pass", "{} Pass",
    "Aldren, Borvik, Calder, Drumna, Eldrin, Falken, Gorran, Hesper, Ilvar, Jarnet, Korsa, Lindal")
PORT = SubjectKind("port", "Port {}",
    "Averly, Brandt, Carrow, Delmar, Ensor, Fintry, Garvel, Hallin, Ivers, Jessop, Kinlow, Larkin")
LAKE = SubjectKind("lake", "Lake {}",
    "Amrel, Birna, Cazel, Doria, Embla, Fenna, Grelin, Huld, Imra, Jelna, Kivra, Lomar")
SHIP = SubjectKind("ship", "ship {}",
    "Aurora, Beagle, Calypso, Dolphin, Egret, Fulmar, Gannet, Heron, Ibis, Juno, Kestrel, Lark")
GUIDE = SubjectKind("guide", "{}",
    "Maya, Nils, Olga, Pablo, Quinn, Rosa, Sven, Tara, Umar, Vera, Wendy, Yusuf")
COUNTRY = SubjectKind("country", "{}",
    "France, Spain, Italy, Germany, Japan, Egypt, Greece, Portugal, Norway, Austria, Ireland, Poland")
CITY = SubjectKind("city", "{}",
    "Paris, Madrid, Rome, Berlin, Tokyo, Cairo, Athens, Lisbon, Oslo, Vienna, Dublin, Warsaw")

LEVEL = Gauge("river_level", "Get a river's current water level.", RIVER,
    "the level of {}", "{} cm", 210, 680)
SNOW = Gauge("snow_depth", "Get the current snow depth at a mountain pass.", PASS,
    "the snow depth at {}", "{} cm", 33, 98)
WIND = Gauge("wind_speed", "Get the current wind speed at a port.", PORT,
    "the wind speed at {}", "{} km/h", 22, 79)
WAIT = Gauge("ferry_wait", "Get the current ferry wait at a port.", PORT,
    "the ferry wait at {}", "{} minutes", 23, 95)
DEPTH = Gauge("lake_depth", "Get a lake's current depth.", LAKE,
    "the depth of {}", "{} feet", 23, 98)
OFFSHORE = Gauge("distance_to_shore", "Get a ship's current distance from shore.", SHIP,
    "{}'s distance from shore", "{} km", 130, 480)
BIKES = Gauge("available_bikes", "Get our current number of available bikes in a city.", CITY,
    "our available bike count in {}", "{}", 130, 680)

CAPITAL_OF = Lookup("country_capital", "Look up a country's capital.", COUNTRY, CITY, "the capital of {}")
VISITING = Link("guide_city", "Get the city a tour guide is in now.", GUIDE, CITY,
    "guide {} is in {}", "{}'s current city", CAPITAL_OF)
CROSSING = Link("guide_pass", "Get the mountain pass a guide is crossing now.", GUIDE, PASS,
    "guide {} is crossing {}", "the pass that {} is crossing")
BOUND = Link("ship_destination", "Get the port a ship is heading for.", SHIP, PORT,
    "{} is heading for {}", "{}'s destination")
RAFTING = Link("guide_river", "Get the river a guide is rafting now.", GUIDE, RIVER,
    "guide {} is rafting {}", "the river that {} is rafting")

_GEOGRAPHY = (
    single("flood-margin", LEVEL, "n - x",
        "Flooding starts at a level of {n:750-900/50} cm. How many centimeters below that is {a} now?"),
    single("level-in-meters", LEVEL, "x / 100",
        "The bulletin gives river levels in meters. What should it say for {a} now?", CONVERTER),
    single("more-snow", SNOW, "x + n",
        "If another {n:15-45/5} cm of snow settled on {a} now, how deep would it be in centimeters?"),
    single("depth-in-inches", DEPTH, "x * 12",
        "How deep is {a} at present, measured in inches?", CONVERTER),
    single("round-trip", OFFSHORE, "x * 2",
        "How many kilometers is a flight from shore to {a}'s current position and back?"),
    single("wait-in-seconds", WAIT, "x * 60",
        "A countdown display shows the ferry wait in seconds. What should it show now at {a}?", CONVERTER),
    single("balloon-drift", WIND, "x * n",
        "How many kilometers would a balloon drift in {n:3-6} hours at the current wind speed at {a}?"),
    single("anchor-rope", DEPTH, "x * 3 + n",
        "Anchor rope must be triple the depth plus {n:5-20/5} feet. How many feet does {a} need now?"),
    single("hours-to-shore", OFFSHORE, "x / 10",
        "At 10 km/h, how many hours would {a} need to reach shore from where it is now?"),

    parallel("rise-and-fall", (LEVEL, "x + n"), (LEVEL, "x - m"),
        "In centimeters, where would {a} stand after rising {n:20-90/10} cm, and {b} after falling "
        "{m:30-80/10} cm?"),
    parallel("snow-and-river-units", (SNOW, "x * 10"), (LEVEL, "x / 100"),
        "Give the snow depth at {a} in millimeters and the level of {b} in meters.", CONVERTER),
    parallel("gale-and-boarding", (WIND, "n - x"), (WAIT, "x + m"),
        "How far below {n:100-120/10} km/h is the wind at {a}, and how many minutes is the wait at {b} plus "
        "{m:20-50/10} for boarding?"),
    parallel("melt-and-drought", (SNOW, "x / 2"), (DEPTH, "x - n"),
        "How deep is the snow at {a} if half melts, and how deep is {b} if it drops {n:3-9} feet?"),
    parallel("two-ships", (OFFSHORE, "x - n"), (OFFSHORE, "x + m"),
        "How far from shore is {a} after moving {n:30-90/10} km closer, and {b} after moving {m:20-80/10} km "
        "farther out?"),
    parallel("chart-units", (OFFSHORE, "x * 1000"), (DEPTH, "x * 12"),
        "How many meters from shore is {a}, and how many inches deep is {b}?", CONVERTER),
    parallel("gust-and-plow", (WIND, "x * 2"), (SNOW, "x - n"),
        "How fast is a gust of twice the wind speed at {a}, and how deep is the snow at {b} once "
        "{n:10-20/5} cm is plowed off?"),
    parallel("two-queues", (WAIT, "x * 3"), (WAIT, "x - n"),
        "In minutes, what would the ferry wait be at {a} if it tripled, and at {b} if it fell by "
        "{n:5-15/5} minutes?"),
    parallel("bridge-and-range", (LEVEL, "n - x"), (OFFSHORE, "x - 100"),
        "How many centimeters is {a} below its {n:800-1000/100} cm mark, and how far is {b} beyond the "
        "100 km coastal zone?"),

    chain("group-rental", VISITING, BIKES, "x - n",
        "If a group takes {n:20-60/5} of our bikes in {a}, how many are left available there?"),
    chain("snow-pole", CROSSING, SNOW, "n - x",
        "How many centimeters of a {n:150-250/50} cm marker pole stick out of the snow at {a}?"),
    chain("spare-tires", VISITING, BIKES, "x * 2",
        "How many tires would it take to refit all our available bikes in {a}?"),
    chain("wait-and-customs", BOUND, WAIT, "x + n",
        "How many minutes do the ferry wait and a {n:15-45/5}-minute customs check take at {a}?"),
    chain("bike-takings", VISITING, BIKES, "x * 10",
        "At $10 a bike, what would we earn by renting out every available bike in {a}?"),
    chain("rafting-level", RAFTING, LEVEL, "x * 10",
        "My logbook uses millimeters. What is the level of {a} in that unit?", CONVERTER),
    chain("headwind", BOUND, WIND, "x + n",
        "Cycling at {n:12-25} km/h straight into the wind at {a}, what airspeed would I feel in km/h?",
        CALCULATOR),
    chain("packed-snow", CROSSING, SNOW, "x / 2",
        "Rolling packs snow to half its depth. How many centimeters would that leave at {a}?"),
    chain("bike-delivery", VISITING, BIKES, "n - x",
        "We want {n:750-950/50} bikes available in {a}. How many more must we deliver?"),
)

# Services, servers, repositories and queues of an invented company.

SERVICE = SubjectKind("service", "the {} service",
    "auth, billing, search, checkout, mailer, catalog, gateway, profile, upload, payments, reports, chat")
SERVER = SubjectKind("server", "server {}",
    "Atlas, Boreas, Castor, Draco, Echo, Fornax, Gemini, Hydra, Indus, Janus, Lyra, Mensa")
REPO = SubjectKind("repo", "our {} repo",
    "parser, website, mobile, backend, installer, compiler, dashboard, scheduler, plugins, editor, "
    "router, sdk")
QUEUE = SubjectKind("queue", "the {} queue",
    "email, export, import, thumbnail, invoice, backup, webhook, indexing, cleanup, audit, video, refund")
PHRASE = SubjectKind("status_text", "{}",
    "Bad Request, Unauthorized, Forbidden, Not Found, Too Many Requests, Internal Server Error, Bad Gateway, "
    "Service Unavailable")
STATUS = SubjectKind("code", "HTTP {}", "400, 401, 403, 404, 429, 500, 502, 503")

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

_PROGRAMMING = (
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

# Tanks, kilns, pumps, drones and gas detectors of an invented plant.

TANK = SubjectKind("tank", "tank {}",
    "Alpha, Bravo, Delta, Foxtrot, Golf, Juliet, Kilo, Oscar, Romeo, Sierra, Tango, Victor")
KILN = SubjectKind("kiln", "the {} kiln",
    "red, blue, green, yellow, black, white, orange, purple, brown, gray/grey, silver, pink")
PUMP = SubjectKind("pump", "the {} pump",
    "cellar, garden, boiler, roof, well, laundry, kitchen, garage, orchard, stable, pond, workshop")
DRONE = SubjectKind("drone", "drone {}",
    "Finch, Hawk, Kite, Magpie, Osprey, Owl, Raven, Robin, Sparrow, Swift, Tern, Wren")
SCALE = SubjectKind("scale", "the {} scale",
    "dock, bakery, dairy, mill, warehouse, barn, lab, market, pantry, depot, yard, cannery")
DETECTOR = SubjectKind("detector", "detector {}",
    "Agate, Beryl, Coral, Flint, Garnet, Jade, Jasper, Onyx, Opal, Pearl, Ruby, Topaz")
FORMULA = SubjectKind("formula", "{}", "CH4, NH3, O3, H2, Cl2")
GAS = SubjectKind("gas", "{}", "methane/CH4, ammonia/NH3, ozone/O3, hydrogen/H2, chlorine/Cl2")

VOLUME = Gauge("tank_volume", "Read the current volume of water in a tank.", TANK,
    "the water volume in {}", "{} liters", 210, 780)
HEAT = Gauge("kiln_temperature", "Read a kiln's current temperature.", KILN,
    "the temperature of {}", "{} \u00b0C", 310, 780)
FLOW = Gauge("pump_flow", "Read a pump's current flow rate.", PUMP,
    "the flow of {}", "{} liters per minute", 23, 98)
POWER = Gauge("pump_power", "Read a pump's current power draw.", PUMP,
    "the power draw of {}", "{} watts", 210, 780)
CHARGE = Gauge("drone_battery", "Read a drone's current battery level.", DRONE,
    "the battery level of {}", "{}%", 23, 78)
HEIGHT = Gauge("drone_altitude", "Read a drone's current altitude.", DRONE,
    "the altitude of {}", "{} meters", 130, 480)
LOAD = Gauge("scale_load", "Read the current load on a scale.", SCALE,
    "the load on {}", "{} kg", 33, 98)
TRACE = Gauge("gas_level", "Read the current level of a gas in our reactor.", GAS,
    "our reactor's {} level", "{} ppm", 130, 480)

GAS_OF = Lookup("gas_name", "Look up the name for a chemical formula.", FORMULA, GAS, "{}")
TRACKING = Link("tracked_gas", "Get the gas that a detector is tracking now.", DETECTOR, GAS,
    "{} is tracking {}", "the gas that {} is tracking", GAS_OF)
FEEDING = Link("connected_tank", "Get the tank that a pump is connected to now.", PUMP, TANK,
    "{} is connected to {}", "{}'s tank")
WATCHING = Link("inspected_kiln", "Get the kiln that a drone is inspecting now.", DRONE, KILN,
    "{} is inspecting {}", "the kiln that {} is inspecting")
SUPPLY = Link("filling_pump", "Get the pump that is filling a tank now.", TANK, PUMP,
    "{} is being filled by {}", "the pump filling {}")

_SENSORS = (
    single("room-in-tank", VOLUME, "n - x",
        "Every tank holds {n:900-1200/100} liters when full. How many more liters fit into {a} now?"),
    single("kelvin", HEAT, "x + 273.15",
        "The lab sheet asks for kelvins. What is the current temperature of {a} on that scale?", CONVERTER),
    single("pumped-volume", FLOW, "x * n",
        "At its current flow, how many liters does {a} move in {n:3-9} minutes?"),
    single("kilowatts", POWER, "x / 1000",
        "How many kilowatts is {a} drawing at the moment?", CONVERTER),
    single("charging-time", CHARGE, "(100 - x) * 2",
        "Charging takes two minutes per percentage point. How many minutes does {a} now need to reach 100%?"),
    single("grams", LOAD, "x * 1000",
        "A shipping form wants grams. What is the current load on {a} in grams?", CONVERTER),
    single("net-weight", LOAD, "x - n",
        "The load now on {a} includes a crate of {n:4-12} kg. How many kilograms do the contents weigh?"),
    single("descent-time", HEIGHT, "x / 2",
        "Descending two meters a second from its current altitude, how many seconds does {a} need to land?"),
    single("heating-ramp", HEAT, "x + 10 * n",
        "If {a} warms by 10 \u00b0C a minute from now on, how hot will it be in {n:3-9} minutes?"),

    parallel("drain-and-top-up", (VOLUME, "x - n"), (VOLUME, "x + m"),
        "How many liters are in {a} after draining {n:50-150/25}, and in {b} after adding {m:20-90/10}?"),
    parallel("empty-and-climb", (CHARGE, "100 - x"), (HEIGHT, "x + n"),
        "How many points short of 100% is the battery of {a}, and how high would {b} be after climbing "
        "{n:20-90/10} meters?"),
    parallel("small-units", (VOLUME, "x * 1000"), (LOAD, "x * 1000"),
        "Give the water in {a} in milliliters and the load on {b} in grams.", CONVERTER),
    parallel("hourly-use", (FLOW, "x * 60"), (POWER, "x * 2"),
        "At present rates, how many liters does {a} move in an hour, and how many watt-hours does {b} "
        "use in two?"),
    parallel("firing-and-cooling", (HEAT, "n - x"), (HEAT, "x - m"),
        "How many degrees is {a} below {n:900-1100/100} \u00b0C, and how hot would {b} be after cooling by "
        "{m:50-150/50} \u00b0C?"),
    parallel("sacks-and-halves", (LOAD, "x + 2 * n"), (VOLUME, "x / 2"),
        "What will {a} read with two more {n:10-25/5} kg sacks, and how many liters is half the water in "
        "{b}?"),
    parallel("survey-units", (HEIGHT, "x / 1000"), (HEAT, "x + 273.15"),
        "What is the altitude of {a} in kilometers, and the temperature of {b} in kelvins?", CONVERTER),
    parallel("value-and-limit", (LOAD, "x * n"), (LOAD, "m - x"),
        "What is the load on {a} worth at ${n:3-6} a kilogram, and how far is {b} below its "
        "{m:150-200/50} kg limit?"),
    parallel("fuse-and-leak", (POWER, "1000 - x"), (FLOW, "x - n"),
        "How many watts under 1,000 is {a} drawing, and what is {b}'s flow less a leak of {n:5-15/5} liters "
        "per minute?"),

    chain("alarm-margin", TRACKING, TRACE, "n - x",
        "The reactor alarm sounds at {n:600-900/100} ppm. How many ppm below that is {a}?"),
    chain("watering", FEEDING, VOLUME, "x - 3 * n",
        "If I draw three {n:10-30/10}-liter cans from {a}, how many liters are left in it?", CALCULATOR),
    chain("venting", TRACKING, TRACE, "x / 2",
        "Venting halves every gas level in the reactor. How many ppm would that leave of {a}?"),
    chain("overheat", WATCHING, HEAT, "x - n",
        "Gloves are rated for {n:150-250/50} \u00b0C. How many degrees above that is {a}?"),
    chain("dosing", TRACKING, TRACE, "x + n",
        "If we add {n:20-90/10} ppm of {a} to the reactor, what level will that gas reach?"),
    chain("ten-minute-fill", SUPPLY, FLOW, "x * 10",
        "At its present flow, how many liters will {a} deliver in 10 minutes?"),
    chain("cubic-meters", FEEDING, VOLUME, "x / 1000",
        "How many cubic meters of water are in {a}?", CONVERTER),
    chain("pump-and-lamp", SUPPLY, POWER, "x + n",
        "How many watts do a {n:40-100/20}-watt lamp and {a} draw together?"),
    chain("scrubbing", TRACKING, TRACE, "x / 10",
        "A scrubber removes 90% of any gas in the reactor. How many ppm would remain of {a}?"),
)

DOMAINS = {"finance": _FINANCE, "geography": _GEOGRAPHY, "programming": _PROGRAMMING, "sensors": _SENSORS}
