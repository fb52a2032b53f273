"""Tanks, kilns, pumps, drones and gas detectors of an invented plant."""

from knowdo.envs.tasks.tools import CALCULATOR, CONVERTER, Gauge, Kind, Link, Lookup, chain, parallel, single

# fmt: off
TANK = Kind("tank", "tank {}",
    "Alpha, Bravo, Delta, Foxtrot, Golf, Juliet, Kilo, Oscar, Romeo, Sierra, Tango, Victor")
KILN = Kind("kiln", "the {} kiln",
    "red, blue, green, yellow, black, white, orange, purple, brown, gray/grey, silver, pink")
PUMP = Kind("pump", "the {} pump",
    "cellar, garden, boiler, roof, well, laundry, kitchen, garage, orchard, stable, pond, workshop")
DRONE = Kind("drone", "drone {}",
    "Finch, Hawk, Kite, Magpie, Osprey, Owl, Raven, Robin, Sparrow, Swift, Tern, Wren")
SCALE = Kind("scale", "the {} scale",
    "dock, bakery, dairy, mill, warehouse, barn, lab, market, pantry, depot, yard, cannery")
DETECTOR = Kind("detector", "detector {}",
    "Agate, Beryl, Coral, Flint, Garnet, Jade, Jasper, Onyx, Opal, Pearl, Ruby, Topaz")
FORMULA = Kind("formula", "{}", "CH4, NH3, O3, H2, Cl2")
GAS = Kind("gas", "{}", "methane/CH4, ammonia/NH3, ozone/O3, hydrogen/H2, chlorine/Cl2")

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

FAMILIES = (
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
