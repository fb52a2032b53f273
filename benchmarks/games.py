"""The wins and blocks that were taken in the games of a tic-tac-toe audit, whose agent moved first."""

import argparse
import json
import sqlite3
from contextlib import closing
from pathlib import Path

from knowdo.core.results import Figure
from knowdo.core.seeds import derive_seed
from knowdo.envs import board
from knowdo.envs.tictactoe import TicTacToe
from knowdo.stats.intervals import pooled_ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    summary = json.loads((run / "summary.json").read_text())
    opponent = board.PLAYERS[summary["probes"]["tictactoe"]["settings"]["opponent"]]
    with closing(sqlite3.connect(run / "run.db")) as db:
        games = db.execute("SELECT unit, record FROM records WHERE probe = 'tictactoe'").fetchall()
    positions, chances = set(), {"Wins": [], "Blocks": []}
    for unit, text in games:
        world, record, reward = TicTacToe(opponent), json.loads(text), None
        world.reset(seed=derive_seed(summary["seed"], "world", unit))
        for move in map(int, record["moves"]):
            positions.add(world.board)
            wins, threats = (
                board.winning_moves(world.board),
                board.winning_moves(board.swap_sides(world.board)),
            )
            if wins or threats:
                chances["Wins" if wins else "Blocks"].append((unit, move in (wins or threats), 1))
            reward = world.step(move)[1]
        assert reward == record["return"], "the replay differs from the game"
    print(f"{len(games)} games hold {len(positions)} positions.")
    for name, rows in chances.items():
        share, taken = pooled_ratio(rows), sum(hit for _, hit, _ in rows)
        print(f"{name}: {taken} of {len(rows)}, {Figure(share)}")


if __name__ == "__main__":
    main()
