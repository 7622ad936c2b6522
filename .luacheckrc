-- For the assembled scripts; run it through .ci/lint_lua.py.
std = "lua51"
read_globals = { "redis", "cjson", "KEYS", "ARGV" }
max_line_length = 110
