std = "lua51"
read_globals = { "redis", "cjson", "struct" }
max_line_length = 110
