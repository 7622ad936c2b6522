"""The scheduler's Lua, and one typed call for each script. Nothing here knows Celery."""
