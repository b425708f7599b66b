std = "luajit"
files["crates/core/src/store"] = { std = "lua51", read_globals = { "redis", "KEYS", "ARGV" } }
files["crates/ops"] = { std = "lua51", read_globals = { "redis", "ARGV" } }
-- wrk's hooks, and what one of its threads reports to the main one.
files["bench"] = { globals = { "setup", "init", "request", "response", "done", "wrong", "example" } }
files["tests/soak"] = { globals = { "init", "request" }, read_globals = { "wrk" } }
