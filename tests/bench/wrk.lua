-- Arguments: a file to POST and a file that each response must equal. Either may be empty.
local threads = {}
wrong = 0

local function read(path)
  return path ~= "" and assert(io.open(path, "rb")):read("*a") or nil
end

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  wrk.body, expected = read(args[1]), read(args[2])
  wrk.method = wrk.body and "POST" or "GET"
  -- wrk is faster when it need not keep responses, which it decides by whether this function exists.
  if expected then
    response = function(status, _, body)
      if status ~= 200 or body ~= expected then wrong = wrong + 1 end
    end
  end
end

function done(summary)
  local e = summary.errors
  local errors = e.connect + e.read + e.write + e.timeout + math.max(e.status, threads[1]:get("wrong"))
  print(string.format('{"requests": %.0f, "bytes": %.0f, "errors": %.0f}',
    summary.requests, summary.bytes, errors))
end
