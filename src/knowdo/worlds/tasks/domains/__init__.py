"""The tables of families: nine for each domain and topology, of which every third is held out."""

from knowdo.worlds.tasks.domains import finance, geography, programming, sensors

DOMAINS = {
    "finance": finance.FAMILIES,
    "geography": geography.FAMILIES,
    "programming": programming.FAMILIES,
    "sensors": sensors.FAMILIES,
}
