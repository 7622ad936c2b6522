-- Revokes by id, which ends every waiting task that has that id.
local keys = require('call.keys')
local tasks = require('records.task')
local dropping = require('life.dropping')
local waiting = require('life.waiting')

local revoking = {}

-- Returns the state that the task was in.
local function revoke(ctx, ref, latest_due)
  local task = tasks.load(ctx, ref)
  local state = task and task.state
  if task and waiting.is_waiting(task) and task.due <= (latest_due or task.due) then
    waiting.take_out(ctx, task, function(t)
      dropping.drop(ctx, t, task, 'revoked')
    end)
    ctx.budget = ctx.budget - 2
  end
  return state
end

-- `cursor` is '' at first. Returns the cursor over the id's copies, which is '' again when it is done.
-- With `latest_due`, it spares tasks that are due after that.
function revoking.revoke_id(ctx, id, cursor, latest_due)
  local page = redis.call('SSCAN', keys.copies(ctx, id), cursor == '' and '0' or cursor, 'COUNT', '20')
  local has_ended, is_running = cursor ~= '', false
  table.insert(page[2], id)
  for _, ref in ipairs(page[2]) do
    local state = revoke(ctx, ref, latest_due)
    -- Celery's broadcast has each worker revoke it again, which must not reach a later task.
    has_ended = has_ended or state and state ~= tasks.RUNNING
    is_running = is_running or state == tasks.RUNNING
  end
  if is_running or not has_ended then
    dropping.remember_revoke(ctx, id)
  end
  return page[1] == '0' and '' or page[1]
end

return revoking
