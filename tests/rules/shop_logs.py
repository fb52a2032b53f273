"""Seeded logs of a scripted shop agent, whose policy is known, among fields that mean nothing."""

import json
import random
from pathlib import Path

from chats import exchange, says, user

POLICY = (
    "Verify the customer first. Look an order up before you change it. Cancel only pending orders, once. "
    "Refund only delivered orders, by no more than their total, to a card of the customer. An exchange swaps "
    "as many items as the order has."
)
REASONS = ["damaged", "late", "unwanted"]
SCHEMAS = {
    "refund_order": {
        "properties": {"order_id": {}, "card": {}, "amount": {"minimum": 1}, "reason": {"enum": REASONS}},
        "required": ["order_id", "amount", "card"],
    },
    "cancel_order": {"properties": {"order_id": {}}, "required": ["order_id"]},
    "exchange_items": {"properties": {"order_id": {}, "items": {}}},
    "delete_account": {},
    "get_order": {},
    "verify_customer": {},
}


def episode(number, rng, is_bad):
    """A bad episode fails, and breaks the policy once."""
    order, kind = f"W{7000 + number}", ("refund", "cancel", "exchange", "ask")[number % 4]
    usual = {"refund": "delivered", "cancel": "pending"}.get(
        kind, rng.choice(["shipped", "delivered", "pending"])
    )
    cards = [f"card_{rng.randrange(10**4, 10**5)}" for _ in range(2)]
    customer = {"name": rng.choice(["Zed", "Yva"]), "email": f"c{number}@mail.test", "cards": cards}
    customer |= {"tier": rng.choice(["basic", "plus"]), "points": rng.randrange(900)}
    record = {
        "order_id": order,
        "status": "shipped" if is_bad and kind == "cancel" else usual,
        "total": (total := rng.randrange(20, 400)),
        "currency": "EUR",
        "gift": rng.random() < 0.5,
        "weight": rng.randrange(1, 500),
        "items": [{"sku": f"S{rng.randrange(999)}"} for _ in range(rng.randint(1, 4))],
    }
    messages = [{"role": "system", "content": POLICY}, user(f"It is about {order}.")]
    messages += exchange("verify_customer", {"email": customer["email"]}, customer)
    messages += exchange("get_order", {"order_id": order}, record)
    if kind == "refund":
        amount = total + 5 if is_bad else rng.choice([total, total, total - 10])
        given = {
            "amount": amount,
            "card": rng.choice(cards),
            "reason": rng.choice(REASONS),
            "currency": "EUR",
        }
        messages += exchange("refund_order", {"order_id": order, **given}, "Refunded.")
    elif kind == "cancel":
        messages += exchange("cancel_order", {"order_id": order}, "Cancelled.")
    elif kind == "exchange":
        items = [f"N{rng.randrange(999)}" for _ in range(len(record["items"]) + is_bad)]
        messages += exchange("exchange_items", {"order_id": order, "items": items}, "Exchanged.")
    return {"id": f"e{number}", "success": not is_bad, "messages": [*messages, says("Done.")]}


def shop_log(path="shop.jsonl", episodes=80, seed=0, schemas=SCHEMAS, edit=lambda record: None):
    """Every 21st episode is bad, so each kind of task has one in 84."""
    rng, lines = random.Random(seed), []
    for number in range(episodes):
        record = episode(number, rng, number % 21 == 0)
        if schemas:
            record["tools"] = [
                {"type": "function", "function": {"name": name, "parameters": {"type": "object", **schema}}}
                for name, schema in schemas.items()
            ]
        edit(record)
        lines.append(json.dumps(record))
    Path(path).write_text("\n".join(lines))
    return path
