"""The expressions of filters and derived targets. Python's parser reads them, and nothing in them is run as code."""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from raytrain_neuro.data.files.text import folded
from raytrain_neuro.data.spikes.names import first_of
from raytrain_neuro.messages import InputError, suggest

LONGEST, DEEPEST = 2000, 100
OPERATOR = re.compile(r"[-+*/<>=()\[\]`]|\b(and|or|not|in)\s")
NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
QUOTED = r"\"[^\"]*\"|'[^']*'"
KEYWORDS = ("and", "or", "not", "in")
CONSTANTS = {"true": 1.0, "false": 0.0, "nan": np.nan, "inf": np.inf, "pi": np.pi}
# What text is compared with needs no quotes: it runs to the next |, `and`, `or` or closing bracket.
VALUE = re.compile(rf"\s*({QUOTED}|`[^`]+`|(?:(?!\s+(?:and|or)\s)[^|()]|\([^()]*\))*)\s*(\|?)", re.IGNORECASE)
LIST = re.compile(rf"(not\s+)?in\s*[\[(]((?:{QUOTED}|\([^()]*\)|[^\]()'\"])*)[\])]", re.IGNORECASE)
ARITHMETIC: dict[type, np.ufunc] = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply}
ARITHMETIC |= {ast.Div: np.divide, ast.Pow: np.power, ast.Mod: np.mod}
ORDERS: dict[type, np.ufunc] = {ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal}
FUNCTIONS = ("abs", "sign", "sqrt", "log", "norm", "angle", "derivative")


@dataclass(frozen=True)
class Operand:
    """(rows or 1, columns) numbers or text, with NaN or "" where one is missing. True is 1, and false 0.

    Attributes:
        name: How a message calls it.
        periods: Of each column that is an angle, and otherwise 0.
    """

    values: np.ndarray
    name: str = "a result"
    columns: Sequence[str] = ()
    periods: Sequence[float] = ()
    unit: str = ""

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind == "U"


def _comparable(values: np.ndarray) -> np.ndarray:
    """Text that is the same for 1, 1.0 and True, and for every spelling of a word."""

    def spelt(value: object) -> str:
        text = {"true": "1", "false": "0", "nan": ""}.get(text := folded(str(value)), text)
        return f"{float(text):.6g}" if re.fullmatch(rf"[+-]?(?!\d{{7}}){NUMBER}", text) else text.removesuffix(".0")

    distinct, places = np.unique(values, return_inverse=True)
    return np.array([spelt(one) for one in distinct.tolist()], str)[places].reshape(values.shape)


class Expression:
    """Over variables with these `names`, which `load` gives. `key` is the setting, and `kind` what a name stands for.

    >>> variables = {"cursor/vel": Operand(np.array([[3.0, 4.0], [0.0, np.nan]])), "side": Operand(np.c_[["L", "R"]])}
    >>> Expression("norm(cursor/vel) / 5 = 1 or side = up", variables, variables.get).evaluate().values.T
    array([[ 1., nan]])

    Attributes:
        used: The variables that it names, in order.
        absent: After `evaluate`, the values that it looks for and that no row has.
    """

    def __init__(
        self, text: str, names: Collection[str], load: Callable[[str], Operand], key: str = "", kind: str = "variable"
    ) -> None:
        self._text, self._known, self._load, self._key, self._kind = text, names, load, key, kind
        self._parts: list[str | Operand] = []
        self.used: list[str] = []
        self.absent: list[str] = []
        if len(text) > LONGEST:
            raise InputError(f"{key} has an expression of {len(text):,} characters, and the limit is {LONGEST:,}.")
        try:
            self._tree = ast.parse(" ".join(self._tokens()), mode="eval").body
        except (SyntaxError, RecursionError, MemoryError):
            raise self._error("isn't a whole expression, such as `result = R` or `abs(a - b) > 0.5`") from None

    def _error(self, problem: str, remedy: str = "") -> InputError:
        return InputError(f"{self._key}: {self._text!r} {problem}. {remedy}".strip())

    def _unknown(self, word: str) -> InputError:
        return self._error(f"has {word!r}, which isn't a number or a {self._kind}", suggest(word, self._known))

    def _symbol(self, part: str | Operand) -> str:
        self._parts.append(part)
        self.used += [part] if isinstance(part, str) and part not in self.used else []
        return f"_{len(self._parts) - 1}"

    def _word(self, word: str) -> str:
        if word[:1] == "`":
            if not (name := first_of(self._known, [word[1:-1]])):
                raise self._unknown(word[1:-1])
            return self._symbol(name)
        text = word[1:-1] if re.fullmatch(QUOTED, word) else word
        return self._symbol(Operand(np.array([[text]], str), text))

    def _tokens(self) -> Iterator[str]:
        """As Python, with a symbol for each name and value. The longest known name counts, so it may hold a /."""
        odd = [one for one in self._known if re.search(r"\W", one) and not re.fullmatch(rf"\W*({NUMBER})?", one)]
        longest = "".join(rf"{re.escape(one)}(?!\w)|" for one in sorted(odd, key=len, reverse=True))
        token = re.compile(rf"\s*({longest}{QUOTED}|`[^`]+`|{NUMBER}(?!\w)|\w+|[=!<>]=|\*\*|\S)", re.IGNORECASE)
        text, place, before = self._text, 0, ""
        while found := token.match(text, place):
            word, place, last = found[1], found.end(), self._parts[-1] if before.startswith("_") else None
            if word in ("=", "==", "!=") and isinstance(last, str) and (left := self._load(last)).is_text:
                values, more = [], "|"
                while more and (value := VALUE.match(text, place)):
                    values.append(self._value(value[1].strip(), left))
                    place, more = value.end(), value[2]
                before = f"{'!=' if word == '!=' else '=='} {' | '.join(values)}"
            elif (
                isinstance(last, str)
                and (items := LIST.match(text, found.start(1)))
                and (left := self._load(last)).is_text
            ):
                values, place = [one.strip() for one in re.findall(rf"\s*(?:{QUOTED})|[^,]+", items[2])], items.end()
                before = f"{'not ' * bool(items[1])}in [{', '.join(self._value(one, left) for one in values if one)}]"
            elif re.fullmatch(NUMBER, word, re.IGNORECASE):
                before = self._symbol(Operand(np.array([[float(word)]]), word))
            elif word.lower() in KEYWORDS or (word.lower() in FUNCTIONS and text[place:].lstrip().startswith("(")):
                before = word.lower()
            elif word[0] not in "`'\"" and re.search(r"\w", word) and (name := first_of(self._known, [word])):
                # In `position[x]`, x is one of position's columns.
                picks = before == "[" and re.search(r"(?<!\bin)(?<=[\w`)])\[\s*$", text[: found.start(1)])
                before = self._word(word) if picks else self._symbol(name)
            elif word.lower() in CONSTANTS:
                before = self._symbol(Operand(np.array([[CONSTANTS[word.lower()]]]), word))
            else:
                before = "==" if word == "=" else self._word(word) if re.match(r"\w|[`'\"].", word) else word
            yield before

    def _value(self, word: str, left: Operand) -> str:
        if not (re.match(r"[^\W\d]", word) and (name := first_of(self._known, [word]))):
            return self._word(word)
        if _comparable(np.array(word)) in _comparable(left.values):
            raise self._error(
                f"has {word}, which is both a {self._kind} and a value of {left.name}",
                f'Write `{word}` for the {self._kind}, or "{word}" for the value.',
            )
        return self._symbol(name)

    def evaluate(self, waits: np.ndarray | None = None) -> Operand:
        """`waits` are the seconds from each row to the next, with NaN where no derivative may be taken across."""
        self._waits = waits
        with np.errstate(all="ignore"):
            result = self._of(self._tree, DEEPEST)
        if not self.used:
            raise self._unknown(result.name) if result.is_text else self._error(f"names no {self._kind}")
        return (
            result
            if result.is_text
            else replace(result, values=np.where(np.isinf(result.values), np.nan, result.values))
        )

    def truths(self, operand: Operand) -> np.ndarray:
        values = _comparable(operand.values) if operand.is_text else operand.values
        if len(operand.values) == 1 and not operand.is_text and operand.name not in (*self.used, Operand.name):
            raise self._error(f"has {operand.name} by itself", "For several values, write them as in `choice = -1|1`.")
        if operand.is_text and np.isin(values, ["0", "1", ""]).all():
            return np.where(values == "", np.nan, values == "1")
        if operand.is_text and len(values) == 1:
            raise self._unknown(operand.name)
        if operand.is_text or values.shape[1] > 1 or not (np.isin(values, [0, 1]) | np.isnan(values)).all():
            raise self._error(f"has {operand.name}, which isn't true or false", "Compare it with one of its values.")
        return values

    def _numbers(self, operand: Operand) -> np.ndarray:
        try:
            return (
                np.where(operand.values == "", "nan", operand.values).astype(float)
                if operand.is_text
                else operand.values
            )
        except ValueError:
            if operand.name not in self.used:
                raise self._unknown(operand.name) from None
            raise self._error(f"needs a number for each row of {operand.name}, which has text") from None

    def _of(self, node: ast.expr, depth: int) -> Operand:
        def of(inner: ast.expr) -> Operand:
            return self._of(inner, depth - 1)

        def options(inner: ast.expr) -> list[Operand]:
            if isinstance(inner, ast.List | ast.Tuple):
                return list(map(of, inner.elts))
            found: list[Operand] = []
            while isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.BitOr):
                found.insert(0, of(inner.right))
                inner = inner.left
            return [of(inner), *found]

        match node if depth else None:
            case ast.Name(symbol) if symbol.startswith("_"):
                return self._load(part) if isinstance(part := self._parts[int(symbol[1:])], str) else part
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, inner):
                values, negative = self._numbers(operand := of(inner)), isinstance(sign, ast.USub)
                return Operand(-values if negative else values, "-" * negative + operand.name, periods=operand.periods)
            case ast.UnaryOp(ast.Not(), inner):
                return Operand(1 - self.truths(of(inner)))
            case ast.BinOp(left, sign, right) if type(sign) in ARITHMETIC:
                return self._calculated(of(left), ARITHMETIC[type(sign)], of(right))
            case ast.BoolOp(sign, parts):
                return _joined([self.truths(of(part)) for part in parts], either=isinstance(sign, ast.Or))
            case ast.Compare(first, signs, rest) if not any(isinstance(one, ast.Is | ast.IsNot) for one in signs):
                each = zip([first, *rest], signs, rest, strict=False)
                return _joined([self._compared(of(left), sign, options(right)) for left, sign, right in each])
            case ast.Subscript(inner, ast.Name(symbol)) if isinstance(place := self._parts[int(symbol[1:])], Operand):
                return self._picked(of(inner), place.name)
            case ast.Call(ast.Name(function), [inner], []) if function in FUNCTIONS:
                return self._called(function, of(inner))
        remedy = f"It takes arithmetic, comparisons, and, or, not, in, and the functions {', '.join(FUNCTIONS)}."
        raise self._error("has a part that isn't allowed" if depth else "is nested too deeply", remedy)

    def _paired(self, left: Operand, right: Operand) -> tuple[np.ndarray, np.ndarray]:
        if len({left.values.shape[1], right.values.shape[1]} - {1}) > 1:
            raise self._error(f"combines {left.values.shape[1]} columns with {right.values.shape[1]}")
        return self._numbers(left), self._numbers(right)

    def _calculated(self, left: Operand, operation: np.ufunc, right: Operand) -> Operand:
        """An angle stays one when something is added to it, and when a constant scales it."""
        values, periods = operation(*self._paired(left, right)), np.zeros(0)
        angle, other = (left, right) if any(left.periods) else (right, left)
        if any(angle.periods) and operation in (np.add, np.subtract):
            periods = np.array(angle.periods)
        elif any(angle.periods) and other.values.size == 1 and (constant := abs(self._numbers(other).item())):
            if operation is np.multiply or (operation is np.divide and angle is left):
                periods = operation(angle.periods, constant)
            elif operation is np.mod and angle is left and np.allclose(angle.periods, constant):
                periods = np.array(angle.periods)
        return Operand(values, periods=np.broadcast_to(periods, values.shape[1]).tolist() if len(periods) else ())

    def _compared(self, left: Operand, sign: ast.cmpop, options: list[Operand]) -> np.ndarray:
        if type(sign) in ORDERS and len(options) == 1:
            ours, theirs = self._paired(left, options[0])
            return np.where(np.isnan(ours) | np.isnan(theirs), np.nan, ORDERS[type(sign)](ours, theirs))
        if type(sign) in ORDERS or not options:
            raise self._error("needs one value on each side of a comparison")
        equal = _joined([self._equal(left, one) for one in options], either=True).values
        return 1 - equal if isinstance(sign, ast.NotEq | ast.NotIn) else equal

    def _equal(self, left: Operand, right: Operand) -> np.ndarray:
        """A missing value equals only `nan` or empty quotes."""
        left, right = (right, left) if len(left.values) < len(right.values) else (left, right)
        if left.is_text and len(left.values) == 1 and left.name not in self.used:
            raise self._unknown(left.name)
        if left.is_text or (right.is_text and right.name in self.used):
            ours, theirs = _comparable(left.values), _comparable(right.values)
            same, ours_lost, theirs_lost = ours == theirs, ours == "", theirs == ""
        else:
            ours, theirs = self._paired(left, right)
            whole = (ours % 1 == 0) & (theirs % 1 == 0)  # Other numbers may have been stored with few digits.
            same = (ours == theirs) | (np.isclose(ours, theirs, rtol=5e-6, atol=0) & ~whole)
            ours_lost, theirs_lost = np.isnan(ours), np.isnan(theirs)
        if len(theirs) == 1 and right.name not in self.used:
            if theirs_lost.all():
                return ours_lost.astype(float)
            self.absent += [] if same.any() else [right.name]
        return np.where(ours_lost | theirs_lost, np.nan, same)

    def _picked(self, operand: Operand, column: str) -> Operand:
        places = {str(n): n for n in range(operand.values.shape[1])} | {one: n for n, one in enumerate(operand.columns)}
        if column not in places:
            raise self._error(f"picks a column that {operand.name} doesn't have", suggest(column, places))
        one = slice(places[column], places[column] + 1)
        return replace(operand, values=operand.values[:, one], columns=(), periods=operand.periods[one])

    def _called(self, function: str, operand: Operand) -> Operand:
        values = self._numbers(operand)
        if any(operand.periods) and function != "derivative":  # A difference of angles is the shorter way round.
            turns = np.array(operand.periods)
            values = np.where(turns > 0, (values + turns / 2) % turns - turns / 2, values)
        if function == "norm":
            return Operand(np.linalg.norm(values, axis=1, keepdims=True), unit=operand.unit)
        if function == "angle":
            if values.shape[1] != 2:
                raise self._error(f"takes the angle of {operand.name}, which needs two columns")
            return Operand(np.arctan2(values[:, 1:], values[:, :1]), periods=[2 * np.pi], unit="rad")
        if function != "derivative":
            return Operand(getattr(np, function)(values), columns=operand.columns)
        if self._waits is None or len(values) < 3:
            raise self._error("takes a derivative, which only a signal has")
        steps, waits = np.diff(values, axis=0), self._waits[:, None]
        for column, period in enumerate(operand.periods):
            steps[:, column] = (steps[:, column] + period / 2) % period - period / 2 if period else steps[:, column]
        slopes = np.pad((steps[1:] + steps[:-1]) / (waits[1:] + waits[:-1]), ((1, 1), (0, 0)), constant_values=np.nan)
        return Operand(slopes, columns=operand.columns, unit=operand.unit and f"{operand.unit}/s")


def _joined(truths: Sequence[np.ndarray], *, either: bool = False) -> Operand:
    """A missing value leaves the result open, unless another settles it."""
    settled = reduce(np.logical_or, [one == either for one in truths])
    return Operand(np.where(settled, either, reduce(np.maximum if either else np.minimum, truths)).astype(float))
