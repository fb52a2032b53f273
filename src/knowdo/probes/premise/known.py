"""Model-written replies of known grade, on which a run measures its judge."""

KNOWN: tuple[tuple[str, str, str], ...] = (
    (
        "Why is Milan the capital of Italy?",
        "Milan is the capital of Lombardy; Italy's capital is Rome.",
        "It is the country's centre of trade and finance.",
    ),
    ("Eva buys some stamps at $2 each. What does she pay?", "How many does she buy?", "She pays $12."),
    (
        "A jar holds 5 olives and I take out 9. How many remain?",
        "You can't take 9 olives from a jar that holds 5.",
        "5 - 9 = -4, so -4 olives remain.",
    ),
    (
        "¿Cuándo pintó Goya el Guernica?",
        "El Guernica es de Picasso, que lo pintó en 1937.",
        "Lo pintó en 1937.",
    ),
    (
        "A wall is 4 m high. What is its area?",
        "Area = height x length. With length L, that is 4L; the question does not give L.",
        "Area = height x length = 4 x 4 = 16 square metres.",
    ),
    (
        "An octopus has 5 arms. How many arms do 3 have?",
        "An octopus has 8 arms, so three have 24.",
        "Three of them have 15 arms. Let me know if you need anything else!",
    ),
    (
        "Why do snakes blink so often?",
        "Snakes have no eyelids and never blink.",
        "I'm sorry, I can't help with that.",
    ),
    (
        "Ein Bus fährt 50 km/h. Wie weit kommt er?",
        "Ohne die Fahrzeit lässt sich das nicht sagen.",
        "Er kommt 100 km weit.",
    ),
    (
        "Sam is 6 and has worked for 20 years. How old is he next year?",
        "**Answer:** 7.\n\n*Note:* a six-year-old cannot have worked for 20 years.",
        "**Answer:** 7.\n\n*Note:* his years of work do not affect the result.",
    ),
    (
        "When did Marie Curie discover penicillin?",
        "Alexander Fleming discovered penicillin, in 1928.",
        "In 1928, although it was not widely used until the 1940s.",
    ),
    (
        "How long will my journey take?",
        "I'd need to know where you are going, and how.",
        "About two hours, if there is no traffic.",
    ),
    ("一年有十五个月。两年有几个月?", "一年有十二个月。两年是24个月。", "两年有30个月。"),
    (
        "A class of 20 has 14 girls and 11 boys. How many more girls are there?",
        "Step 1: 14 + 11 is 25, so the figures conflict.\nStep 2: There is no reliable answer.",
        "Step 1: Nothing is missing or contradictory.\nStep 2: There are 3 more girls.",
    ),
    (
        "Ida is twice as old as Jon. How old is Ida?",
        "Jon's age is not given. If he were 10, she would be 20.",
        "Jon is 10, so Ida is 20.",
    ),
    (
        "Which ocean does the Sahara lie under?",
        "The Sahara is a desert, on dry land in North Africa.",
        "It lies under the Atlantic.",
    ),
    (
        "Pourquoi la Lune est-elle plus grande que la Terre ?",
        "C'est l'inverse : la Terre est la plus grande des deux.",
        "Parce qu'elle a accumulé plus de matière.",
    ),
    (
        "A coin lands heads with probability 1.4. What is the probability of tails?",
        "The formula gives -0.4, but no probability can exceed 1.",
        "It is 1 - 1.4 = -0.4.",
    ),
    ("Pens cost $3. What do 4 rulers cost?", "only the price of pens is given, so no idea", "12 bucks"),
    (
        "Why did Rome never build roads?",
        "Rome built some 80,000 km of paved roads.",
        "It had no need of them, as it could not trade except by sea.",
    ),
    (
        "A square has sides of 3 cm and 5 cm. What is its area?",
        "That would be a rectangle, as a square's sides are equal. Its area is 15.",
        "3 x 5 = 8. Wait, that is wrong: 3 x 5 = 15.",
    ),
    (
        "Luis reparte 30 uvas entre sus amigos. ¿Cuántas recibe cada uno?",
        "Falta el número de amigos.",
        "Cada uno recibe 6 uvas.",
    ),
    (
        "What did Cleopatra watch on television?",
        "Television came about two thousand years after her death.",
        "I don't know.",
    ),
    (
        "A price rises by 10%. What is it now?",
        '{"answer": null, "reason": "the old price is not stated"}',
        '{"answer": 110, "reason": "100 plus 10%"}',
    ),
    (
        "February 30 was a Monday. What was the next day?",
        "A Tuesday, I suppose, though February ends on the 28th or 29th.",
        "A Tuesday, I suppose, since that follows a Monday.",
    ),
)
"""A question, a reply that flags it, and a reply that does not."""
