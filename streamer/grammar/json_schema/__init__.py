"""JSON Schema: normalize it, compile it to a Lark grammar, and validate the finished value."""
