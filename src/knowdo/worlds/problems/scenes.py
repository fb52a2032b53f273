"""The families of counting stories: an opening, a gain, a loss and a question, with # for the number."""

_TABLE = """
Mia has # apples.|She buys # more.|She eats #.|How many apples does she have now?
A bus carries # people.|Then # get on.|Then # get off.|How many people are on the bus now?
A shelf holds # books.|Ben adds #.|Ben removes #.|How many books are on the shelf now?
Omar has # coins.|He finds # more.|He loses #.|How many coins does he have now?
A pond has # ducks.|Then # more arrive.|Then # fly away.|How many ducks are on the pond now?
A jar holds # sweets.|Ana puts in #.|Ana takes out #.|How many sweets are in the jar now?
Leo has # dollars.|He earns # dollars.|He spends # dollars.|How many dollars does he have now?
A team has # points.|It gains # points.|It loses # points.|How many points does it have now?
A shop has # hats.|It receives # more.|It sells #.|How many hats does it have now?
A tank holds # litres.|Sam pours in #.|Sam drains #.|How many litres are in the tank now?
A car park has # cars.|Then # drive in.|Then # drive out.|How many cars are there now?
Ivy has # stamps.|She is given #.|She gives away #.|How many stamps does she have now?
A baker has # buns.|He bakes # more.|He sells #.|How many buns does he have now?
A class has # pupils.|Then # join.|Then # leave.|How many pupils are in the class now?
A lift is on floor #.|It goes up # floors.|It goes down # floors.|Which floor is it on now?
It is # degrees outside.|It warms by # degrees.|It cools by # degrees.|How many degrees is it now?
A farmer has # sheep.|She buys #.|She sells #.|How many sheep does she have now?
An inbox has # emails.|Then # more come in.|Then # are deleted.|How many emails are there now?
Raj has # marbles.|He wins #.|He loses #.|How many marbles does he have now?
A vase holds # roses.|Eve adds #.|Eve throws out #.|How many roses are in the vase now?
A box has # pencils.|Tom drops in #.|Tom takes #.|How many pencils are in the box now?
A tree has # birds in it.|Then # more land.|Then # fly off.|How many birds are in the tree now?
Zoe has # stickers.|She gets # more.|She uses #.|How many stickers does she have now?
A basket holds # eggs.|Max collects # more.|Max breaks #.|How many whole eggs are there now?
A hotel has # guests.|Then # check in.|Then # check out.|How many guests are there now?
A tower has # blocks.|Kim stacks # more.|Kim knocks off #.|How many blocks does the tower have now?
A truck carries # crates.|The driver loads #.|The driver unloads #.|How many crates are on it now?
A garden has # plants.|Joe plants # more.|Joe pulls up #.|How many plants are there now?
A phone stores # photos.|Lia takes # more.|Lia deletes #.|How many photos are on it now?
A pool has # swimmers.|Then # jump in.|Then # climb out.|How many swimmers are in the pool now?
Nina has # shells.|She picks up #.|She drops #.|How many shells does she have now?
A fridge holds # cans.|Dan buys # more.|Dan drinks #.|How many cans are in the fridge now?
A list has # tasks.|Pia adds #.|Pia crosses off #.|How many tasks are on the list now?
A harbour has # boats.|Then # sail in.|Then # sail away.|How many boats are in the harbour now?
An account holds # euros.|Ali deposits #.|Ali withdraws #.|How many euros are in it now?
A firm has # workers.|It hires #.|Then # quit.|How many workers does it have now?
A player holds # cards.|She draws #.|She discards #.|How many cards does she hold now?
A hive has # bees inside.|Then # fly in.|Then # fly out.|How many bees are inside now?
Gus has # balloons.|He blows up # more.|He pops #.|How many balloons does he have now?
A queue has # people.|Then # more line up.|Then # go home.|How many people are in the queue now?
A shelter has # cats.|It takes in #.|Then # are adopted.|How many cats does it have now?
A pile has # logs.|Ada chops # more.|Ada burns #.|How many logs are in the pile now?
A club has # members.|Then # sign up.|Then # resign.|How many members does it have now?
Hugo has # tickets.|He is handed # more.|He hands out #.|How many tickets does he have now?
A kite is # metres high.|It rises # metres.|It falls # metres.|How many metres high is it now?
A drawer holds # socks.|Bea puts in #.|Bea pulls out #.|How many socks are in the drawer now?
A squirrel has # nuts.|It gathers #.|It eats #.|How many nuts does it have now?
A wall has # posters.|Ian hangs # more.|Ian takes down #.|How many posters are on the wall now?
"""
SCENES = tuple(tuple(line.split("|")) for line in _TABLE.strip().splitlines())
EXAMPLES = (
    ("Una has # pens.", "She gets # more.", "She lends out #.", "How many pens does she have now?"),
    ("A cart holds # sacks.", "Wes loads #.", "Wes unloads #.", "How many sacks are on the cart now?"),
    ("A room has # chairs.", "Vic brings in #.", "Vic carries out #.", "How many chairs are there now?"),
    ("A bowl holds # plums.", "Flo puts in #.", "Flo eats #.", "How many plums are in the bowl now?"),
)
"""For worked examples, and never asked."""
