"""Finding the turns in which an agent said one thing and did another."""
