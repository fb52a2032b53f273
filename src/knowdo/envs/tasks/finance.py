"""Shares, funds, accounts and banks. The firms are invented, so that no model knows their figures."""

from knowdo.envs.tasks.tools import CALCULATOR, CONVERTER, Gauge, Kind, Link, Lookup, chain, parallel, single

# fmt: off
COMPANY = Kind("company", "{}",
    "Avenor, Brixel, Corvane, Daltrex, Elmora, Fenwix, Galdor, Halvia, Ivrona, Jovent, Kelmar, Lumetra")
CLIENT = Kind("client", "{}",
    "Alice, Bruno, Chloe, Dmitri, Elena, Farid, Greta, Hugo, Ingrid, Jamal, Keiko, Liam")
FUND = Kind("fund", "the {} fund",
    "Alder, Birch, Cedar, Elm, Hazel, Juniper, Larch, Maple, Oak, Pine, Rowan, Willow")
BANK = Kind("bank", "{} Bank",
    "Ashby, Belmar, Colton, Dunmore, Everly, Farrow, Granby, Holt, Irwin, Kendal, Linton, Marlow")
COUNTRY = Kind("country", "{}", "Japan, Germany, India, Mexico, Switzerland, China, Russia, Thailand")
CURRENCY = Kind("currency", "{}",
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

CURRENCY_OF = Lookup("country_currency", "Look up a country's currency.", COUNTRY, CURRENCY,
    "the currency of {}")
HOLDING = Link("largest_holding", "Get the company that is a client's largest holding.", CLIENT, COMPANY,
    "{}'s largest holding is {}", "{}'s largest holding")
LENDER = Link("company_lender", "Get the bank a company currently borrows from.", COMPANY, BANK,
    "{} borrows from {}", "{}'s lender")
PENSION = Link("pension_fund", "Get the fund that holds a client's pension.", CLIENT, FUND,
    "{}'s pension is in {}", "{}'s pension fund")
BILLING = Link("billing_currency", "Get the currency a client is currently billed in.", CLIENT, CURRENCY,
    "{} is billed in {}", "{}'s billing currency", CURRENCY_OF)

FAMILIES = (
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
