"""Seeded JSON Schemas, each made together with a function that draws its valid values."""

import json
import random

KEYS = ["a", "ab", "é", "x y", "type", "潮", "limit", "cursor", "$ref", "n0", "1"]
TEXTS = ["", "x", "ebb", 'a "b"', "潮\n", "</", "a\\b", " 1 ", "<b>\n</b>\n", "null", "🌊\t"]
SCALARS = [None, True, False, 0, -7, 2**70, 0.5, -1e-07, 1e22, *TEXTS]
STRINGS = [
    ({"minLength": 2, "maxLength": 3}, ["ab", "潮\n", '"\\"']),
    ({"maxLength": 10**6}, TEXTS),
    ({"pattern": r"^[a-c]{2}-\d$"}, ["ab-1"]),
    ({"pattern": "x|y$"}, ["axb", "\ny", 'x"']),
    ({"pattern": r"(^a$)|(^\w+/b$)"}, ["a", "x_1/b"]),
    ({"pattern": "^(?!_)[a-z_]+$"}, ["a_"]),
    ({"pattern": r"^(a|b)\1$"}, ["aa"]),
    ({"pattern": r"\bend\b", "minLength": 4}, ["the end"]),
    ({"format": "date"}, ["2027-03-04", "2000-02-29"]),
    ({"format": "date-time"}, ["2027-12-31T23:59:60.25+01:00"]),
    ({"format": "time"}, ["06:00:00Z"]),
    ({"format": "duration"}, ["P1Y2DT3S", "P4W"]),
    ({"format": "email"}, ["a.b+c@example.org"]),
    ({"format": "hostname"}, ["a-1.example.org"]),
    ({"format": "ipv4"}, ["192.0.2.255"]),
    ({"format": "ipv6"}, ["::", "2001:db8::1", "::ffff:192.0.2.1", "1:2:3:4:5:6:7:8"]),
    ({"format": "uri"}, ["https://example.org/a%20b?c=d#e", "urn:x:y"]),
    ({"format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"]),
    ({"format": "colour"}, ["red"]),
]
LEAVES = [
    ({}, [*SCALARS, [1, {"k": [None]}], {"": 1, 'q"': {}}]),
    ({"type": "string"}, TEXTS),
    *(({"type": "string", **schema}, values) for schema, values in STRINGS),
    ({"type": ["boolean", "null"]}, [True, False, None]),
    ({"type": ["string", "integer"], "minimum": 5}, ["4", 5]),
    ({"type": "integer"}, [0, -12, 2**200]),
    ({"type": "integer", "minimum": -20, "exclusiveMaximum": 300}, [-20, 0, 299]),
    ({"type": "integer", "multipleOf": 7, "minimum": 1}, [7, 7000]),
    ({"type": "number"}, [0, -0.25, 1e300, 5e-324]),
    ({"type": "number", "exclusiveMinimum": 0}, [1e-09, 0.001, 3, 1e21]),
    ({"type": "number", "minimum": -1.5, "maximum": 2}, [-1.5, 0.0, 2.0, 1e-05]),
    ({"type": "number", "multipleOf": 0.25}, [0.75, -2, 3.0, 0.5]),
    ({"type": "number", "multipleOf": 0.75}, [1.5, -2.25, 3]),
    ({"type": "number", "multipleOf": 2.5, "maximum": 10}, [7.5, 5, 10.0]),
    ({"type": "number", "multipleOf": 3}, [6, -9.0]),
    ({"enum": ["ebb", 'a "b"', "é", 3, 2.5, None]}, ["ebb", 'a "b"', "é", 3, 3.0, 2.5, None]),
    ({"type": "string", "enum": ["a", "ab", 1], "minLength": 2}, ["ab"]),
    ({"const": [1, {"a": "</", "b": []}]}, [[1, {"a": "</", "b": []}]]),
    ({"not": {"type": "string"}}, [1, None]),
    ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [[], [2, 1]]),
    ({"type": "array", "contains": {"const": 1}}, [["x", 1]]),
    ({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 5}]}, [1, 5.5]),
    ({"if": {"type": "string"}, "then": {"minLength": 2}, "else": {"type": "null"}}, ["ab", None]),
    ({"type": "object", "minProperties": 1, "maxProperties": 2}, [{"a": 1}, {"a": 1, "b": 2}]),
    ({"type": "object", "propertyNames": {"maxLength": 1}}, [{"a": 1}]),
    (
        {"type": "object", "patternProperties": {"^(?!_).$": {"type": "null"}, "^n": {}}}
        | {"additionalProperties": False},
        [{"a": None, 'n"': 1, "no": 2}],
    ),
    (
        {"allOf": [{"properties": {"a": {"type": "null"}}}], "unevaluatedProperties": False},
        [{"a": None}, {}],
    ),
    (
        {"$ref": "#/$defs/tree"},
        [{"name": "a"}, {"left": {"left": {"name": "b"}}, "right": {"name": ""}}],
    ),
]
TREE = {
    "tree": {"type": "object", "anyOf": [{"$ref": "#/$defs/leaf"}, {"$ref": "#pair"}]},
    "leaf": {"properties": {"name": {"type": "string"}}, "required": ["name"]},
    "pair": {
        "$anchor": "pair",
        "properties": {"left": {"$ref": "#/$defs/tree"}, "right": {"$ref": "#/$defs/tree"}},
        "required": ["left"],
    },
}


def generate(seed):
    """(an object's schema, a function that draws one of its valid values)."""
    schema, draw = _object(random.Random(seed), 2)
    return schema | {"$defs": TREE}, draw


def _any(rng, depth):
    kinds = [_leaf] * 3 + ([_array, _union, _object] if depth else [])
    return rng.choice(kinds)(rng, depth - 1)


def _leaf(rng, depth):
    schema, values = rng.choice(LEAVES)
    return schema, lambda: rng.choice(values)


def _union(rng, depth):
    parts = [_any(rng, depth) for _ in range(rng.randint(1, 3))]
    return {"anyOf": [schema for schema, _ in parts]}, lambda: rng.choice(parts)[1]()


def _array(rng, depth):
    firsts = [_any(rng, depth) for _ in range(rng.choice([0, 0, 1, 2]))]
    items, draw_item = _any(rng, depth)
    fewest = rng.randint(0, 2)
    most = fewest + rng.randint(0, 2)
    schema = {"type": "array", "items": items, "minItems": fewest}
    schema |= {"maxItems": most} if rng.random() < 0.5 else {}
    schema |= {"prefixItems": [first for first, _ in firsts]} if firsts else {}
    draws = [draw for _, draw in firsts] + [draw_item] * most
    return schema, lambda: [draw() for draw in draws[: rng.randint(fewest, most)]]


def _object(rng, depth):
    parts = {key: _any(rng, depth) for key in rng.sample(KEYS, rng.randint(1, 4))}
    required = rng.sample(list(parts), rng.randint(0, len(parts)))
    properties = {key: schema for key, (schema, _) in parts.items()}
    schema = {"type": "object", "properties": properties, "required": required}
    extras = {}
    match rng.choice(["closed", "closed", "open", "typed", "patterned", "split"]):
        case "closed":
            schema["additionalProperties"] = False
            schema |= {"maxProperties": len(parts)} if rng.random() < 0.5 else {}
        case "open":
            extras = {"other": _leaf(rng, 0)[1]}
        case "typed":
            schema["additionalProperties"], draw_extra = _any(rng, 0)
            extras = {"other": draw_extra, "abc": draw_extra}
        case "patterned":
            extra, draw_extra = _any(rng, 0)
            schema |= {"patternProperties": {"^z-": extra}, "additionalProperties": False}
            extras = {"z-1": draw_extra, "z-": draw_extra}
        case "split":
            halves = [{"properties": {key: part}} for key, part in properties.items()]
            schema = {"type": "object", "allOf": [*halves, {"required": required}]}
    draws = {key: draw for key, (_, draw) in parts.items()} | extras

    def draw():
        return {key: each() for key, each in draws.items() if key in required or rng.random() < 0.6}

    return schema, draw


def shuffled(value, rng):
    """The same value, with each object's properties in a random order."""
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


def spoiled(value, rng):
    """A value that differs in one place, and so is often invalid."""
    value = json.loads(json.dumps(value))
    if not (isinstance(value, dict | list) and value):
        return rng.choice(SCALARS)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.7:
        value[key] = spoiled(value[key], rng)
    elif isinstance(value, list):
        value.append(value[key])
    elif rng.random() < 0.5:
        del value[key]
    else:
        value["stray"] = 1
    return value
