"""Rivers, passes, ports and cities. Only the capitals are real, and their figures are private."""

from knowdo.envs.tasks.tools import CALCULATOR, CONVERTER, Gauge, Kind, Link, Lookup, chain, parallel, single

# fmt: off
RIVER = Kind("river", "the {} River",
    "Arlen, Brenna, Corrin, Dovan, Eskel, Farra, Glenna, Harve, Isken, Jorra, Kelve, Lorne")
PASS = Kind("mountain_pass", "{} Pass",
    "Aldren, Borvik, Calder, Drumna, Eldrin, Falken, Gorran, Hesper, Ilvar, Jarnet, Korsa, Lindal")
PORT = Kind("port", "Port {}",
    "Averly, Brandt, Carrow, Delmar, Ensor, Fintry, Garvel, Hallin, Ivers, Jessop, Kinlow, Larkin")
LAKE = Kind("lake", "Lake {}",
    "Amrel, Birna, Cazel, Doria, Embla, Fenna, Grelin, Huld, Imra, Jelna, Kivra, Lomar")
SHIP = Kind("ship", "ship {}",
    "Aurora, Beagle, Calypso, Dolphin, Egret, Fulmar, Gannet, Heron, Ibis, Juno, Kestrel, Lark")
GUIDE = Kind("guide", "{}", "Maya, Nils, Olga, Pablo, Quinn, Rosa, Sven, Tara, Umar, Vera, Wendy, Yusuf")
COUNTRY = Kind("country", "{}",
    "France, Spain, Italy, Germany, Japan, Egypt, Greece, Portugal, Norway, Austria, Ireland, Poland")
CITY = Kind("city", "{}",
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

FAMILIES = (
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
