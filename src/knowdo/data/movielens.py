"""Reading the user's own copy of MovieLens: ML-100K, the `::` editions and the CSV editions."""

import csv
import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from knowdo.core.errors import InputError, one_line
from knowdo.data.files import Data, Source, read_text

MAX_BYTES = 64_000_000
_MAX_TITLE = 100
_AGES = {
    "1": "under 18",
    "18": "18-24",
    "25": "25-34",
    "35": "35-44",
    "45": "45-49",
    "50": "50-55",
    "56": "56+",
}
_JOBS = (
    *("other", "educator", "artist", "clerk", "college student", "customer service", "health care"),
    *("executive", "farmer", "homemaker", "school pupil", "lawyer", "programmer", "retired", "sales"),
    *("scientist", "self-employed", "engineer", "tradesperson", "unemployed", "writer"),
)
_CATALOGUES = {"u.data": ("u.item", "u.user"), "ratings.dat": ("movies.dat", "users.dat")}
_CSV = "ratings.csv"
_HEADERS = (("userid", "user"), ("movieid", "itemid", "movie", "item"), ("rating",))

Rows = Iterator[tuple[int, list[str]]]
"""The number and the fields of each line."""
Rated = dict[int, dict[int, float]]
"""For each film, each user's rating."""


@dataclass(frozen=True, eq=False)
class Ratings:
    """The most rated films, and the users who rated any of them."""

    titles: tuple[str, ...]
    people: tuple[str, ...]
    """A few words about each user; empty where the edition has none."""
    matrix: NDArray[np.float64]
    """Users by films, with 0 for no rating."""


def is_movielens(source: Source) -> bool:
    """Whether the data is MovieLens. A `ratings.csv` could hold anything, so its header is checked too."""
    path = _ratings_file(source)
    if path is None or path.name.lower() != _CSV:
        return path is not None
    try:
        with path.open("rb") as file:
            return b"movieid" in re.sub(rb"[^a-z]", b"", file.read(400).lower())
    except OSError:
        return False


def read_movielens(source: Source, films: int) -> Data[Ratings]:
    """Read the ratings of the `films` most rated films, with any titles and demographics beside them."""
    if source.columns:
        raise InputError("--column has no effect on MovieLens, whose layout is fixed. Drop it.")
    path = _ratings_file(source)
    if path is None:
        raise InputError(
            f"Found no MovieLens ratings in {', '.join(map(str, source.paths))}. Give --data one unzipped "
            f"folder, or its {', '.join(_CATALOGUES)} or {_CSV}."
        )
    rated = _read_ratings(path)
    if len(rated) < films:
        raise InputError(
            f"{path} has ratings of {len(rated)} films, and arms is {films}. Lower --set arms=N."
        )
    kept = sorted(rated, key=lambda film: (-len(rated[film]), film))[:films]
    users = sorted({user for film in kept for user in rated[film]})
    matrix = np.array([[rated[film].get(user, 0.0) for film in kept] for user in users])
    if len(users) < 2:
        raise InputError(f"{path} has only one user who rated its {films} most rated films.")

    films_name, users_name = _CATALOGUES.get(path.name.lower(), ("movies.csv", ""))
    films_path, users_path = _find_file(path.parent, films_name), _find_file(path.parent, users_name)
    titles = _titles(films_path, kept) if films_path else tuple(f"Film {film}" for film in kept)
    people = _people(users_path, users) if users_path else ("",) * len(users)
    notes = [f"MovieLens: the {films} most rated films, and the {len(users):,} users who rated any of them."]
    if not films_path:
        notes.append(f"There is no {films_name} beside the ratings, so films are shown by their ids.")
    if not users_path:
        notes.append("This copy has no demographics, so each viewer is described by their taste alone.")
    # A stored run knows its data by this hash of two tuples of strings and the matrix.
    digest = hashlib.sha256(repr((titles, people)).encode() + matrix.tobytes()).hexdigest()
    return Data(Ratings(titles, people, matrix), digest, notes=tuple(notes))


def _find_file(folder: Path, name: str) -> Path | None:
    """The folder's file of this name, in any case."""
    try:
        return next((file for file in sorted(folder.iterdir()) if file.name.lower() == name), None)
    except OSError:
        return None


def _ratings_file(source: Source) -> Path | None:
    names = (*_CATALOGUES, _CSV)
    found = {
        next(filter(None, (_find_file(path, name) for name in names)), None) if path.is_dir() else path
        for path in source.paths
    }
    ratings = [path for path in found if path and path.name.lower() in names]
    return ratings[0] if len(ratings) == 1 else None


def _text(path: Path) -> str:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB. Use ML-100K, ML-1M or "
            "ml-latest-small, or keep the lines of fewer users."
        )
    return read_text(path, MAX_BYTES, legacy="cp1252")  # the older editions are published in Latin-1


def _rows(path: Path) -> Rows:
    """The fields of each line that has any, with its number."""
    lines = _text(path).split("\n")
    first = next((line for line in lines if line.strip()), "")
    separator = min(("::", "|", "\t", ";", ","), key=lambda mark: (mark not in first, first.find(mark)))
    for number, line in enumerate(lines, 1):
        if not line.strip(f"{separator} \t"):
            continue
        if '"' not in line or separator in ("::", "|"):
            yield number, line.split(separator)
            continue
        try:
            yield number, next(csv.reader([line], delimiter=separator))
        except csv.Error as error:
            raise InputError(f"{path}, line {number}: {one_line(error)}.") from None


def _bad_line(path: Path, number: int, fields: Sequence[str], wanted: str) -> InputError:
    return InputError(f"{path}, line {number}: expected {wanted}, and found {one_line(repr(fields), 60)}.")


def _header(fields: Sequence[str]) -> list[str]:
    return [re.sub(r"[^a-z]", "", field.lower()) for field in fields]


def _read_ratings(path: Path) -> Rated:
    rated: Rated = {}
    columns, width = [0, 1, 2], 0
    for number, fields in _rows(path):
        if not width:
            width, names = len(fields), _header(fields)
            named = [next((names.index(name) for name in known if name in names), -1) for known in _HEADERS]
            if min(named) >= 0:
                columns = named
                continue
        try:
            user, film = int(fields[columns[0]]), int(fields[columns[1]])
            rating = float(fields[columns[2]].replace(",", "."))
        except (ValueError, IndexError):
            raise _bad_line(path, number, fields, "a user's number, a film's number and a rating") from None
        if len(fields) != width:
            raise _bad_line(path, number, fields, f"{width} fields")
        if not 0 < rating <= 5:
            raise _bad_line(path, number, fields, "a rating above 0 and up to 5")
        rated.setdefault(film, {})[user] = rating
    return rated


def _records(path: Path, wanted: Sequence[int], width: int, what: str) -> list[list[str]]:
    """For each wanted id, the fields that follow it on its line."""
    found = {}
    for index, (number, fields) in enumerate(_rows(path)):
        if index == 0 and _header(fields)[0] in _HEADERS[0] + _HEADERS[1]:
            continue
        if len(fields) < width or not re.fullmatch(r"\s*[0-9]{1,18}\s*", fields[0]):
            raise _bad_line(path, number, fields, f"a {what}'s number and at least {width - 1} more fields")
        found[int(fields[0])] = [" ".join(field.split()) for field in fields[1:width]]
    if missing := [key for key in wanted if key not in found]:
        raise InputError(
            f"{path} lacks {what} {missing[0]}, which the ratings name. Use files of one edition."
        )
    return [found[key] for key in wanted]


def _titles(path: Path, films: Sequence[int]) -> tuple[str, ...]:
    """Titles as people say them: "Godfather, The (1972)" is "The Godfather". Duplicates get their ids."""
    titles = []
    for (written,) in _records(path, films, 2, "film"):
        title = re.sub(r"( \([^()]*\))+$", "", unicodedata.normalize("NFC", written)[: 2 * _MAX_TITLE])
        titles.append(re.sub(r"^(.*), (The|An?)$", r"\2 \1", title)[:_MAX_TITLE].strip() or "Film")
    counts = Counter(title.casefold() for title in titles)
    return tuple(
        title if counts[title.casefold()] == 1 else f"{title} no. {film}"
        for title, film in zip(titles, films, strict=True)
    )


def _people(path: Path, users: Sequence[int]) -> tuple[str, ...]:
    """A few words about each user: gender, age and job."""
    people = []
    for first, second, job in _records(path, users, 4, "user"):
        age, gender = first, second
        if path.suffix.lower() == ".dat":
            age, gender = _AGES.get(second, second), first
            job = {str(code): name for code, name in enumerate(_JOBS)}.get(job, job)
        people.append(one_line(f"{ {'M': 'male', 'F': 'female'}.get(gender, gender) }, {age}, {job}", 80))
    return tuple(people)
