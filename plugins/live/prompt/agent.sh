# Talks to a Nexusd broker as the agent {{.Name}}.
base=$HOME/.nexusd/agents/{{.Name}}
fail() { printf '%s\n' "$1" >&2; exit 1; }
get() { sed -n "s/^ *\"$1\": \"\(.*\)\".*/\1/p" "$base.json"; }
put() { # The file is replaced whole, so a kill cannot leave half of it.
  (umask 077; sed "s/\"$1\": \".*\"/\"$1\": \"$2\"/" "$base.json" >"$base.$$.tmp") &&
    mv -f "$base.$$.tmp" "$base.json" || fail "Cannot write $base.json."
}
member() { printf '%s\n' "$body" | LC_ALL=C sed -n "s/.*\"$1\":\"*\([0-9a-z_]*\).*/\1/p"; }
hex() { od -An -v -tx1 "$@" | tr -d ' \n'; }
quote() ( # Standard input as a JSON string.
  export LC_ALL=C
  printf '"%s"' "$(tr -d '\000-\010\013-\037' | sed "s/[\\\"]/\\\\&/g; s/$(printf '\t')/\\\\t/g; \$!s/\$/\\\\n/" | tr -d '\n')"
)
call() { # PATH [CURL OPTIONS]. The key reaches curl by a pipe, so ps never shows it.
  body=$(target=$(get url)$1; shift; echo "header = \"Authorization: Bearer $(get key)\"" |
    curl -q -g -s -K - {{if .CA}}--cacert "$base.pem" {{end}}--connect-timeout 10 -m 65 -w ' %{http_code}' "$@" "$target") ||
    body="Cannot reach the broker. 000"
  status=${body##* } body=${body% *}
}
ask() { # A call that is tried again while the broker is away.
  call "$@" -S; tries=1
  while :; do
    case $status$body in
      200*'"nexusd/error":{"code":"OUTCOME_UNKNOWN"'* | 200*'"nexusd/error":{"code":"PLUGIN_UNAVAILABLE"'* | 000* | 429* | 50[0234]*) ;;
      200*) return ;;
      401*) fail "The owner has ended this key. Stop listening, and remove your note on it." ;;
      *) fail "$body" ;;
    esac
    [ "$tries" != "$max_tries" ] || fail "$body"
    sleep $((tries < 10 ? tries : 10)); tries=$((tries + 1)); call "$@"
  done
}
tool() { # NAME ARGUMENTS
  trap 'rm -f "$base.$$.tmp"' EXIT
  (umask 077; printf '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"%s","arguments":%s}}' "$1" "$2" >"$base.$$.tmp")
  ask /api/mcp -H 'Content-Type: application/json' --data-binary "@$base.$$.tmp"
  case $body in *'"isError":true'* | *'"error":{"code"'*) fail "$body" ;; esac
  printf '%s\n' "$body"
}
max_tries=5
case $1:$# in
listen:[12]) # Only the cursor that you pass confirms messages, so none is lost to a kill.
  case $2 in '') ;; *[!0-9]* | ????????????????*) fail "That is no cursor." ;; *) put cursor "$2" ;; esac
  find "$base".*.tmp -mtime +0 -exec rm -f {} + 2>/dev/null # what kills have left
  put pid $$; max_tries=endless
  ask "/api/agents/presence?cursor=$(get cursor)" -X POST
  cursor=$(member cursor) presence=$(member presence_id)
  put cursor "$cursor"; put presence_id "$presence"
  while ask "/api/agents/events?cursor=$cursor&presence=$presence&wait=50"; do
    case $body in '{"cursor":'*'"events":[{'*) break ;; '{"cursor":'*) ;; *) sleep 10 ;; esac
  done
  printf '%s\n' "$body" "Answer these. Then confirm them and listen again: {{.Run}} listen $(member cursor)" ;;
check:1)
  call /api/agents/me
  kill -0 "$(get pid)" 2>/dev/null && case $status$(member presence) in 200online | 000 | 5*) ;; *) false ;; esac ||
    fail "Not listening. Start the listener: {{.Run}} listen"
  echo Listening. ;;
send:[234])
  tool send_message "$(printf '{"to":%s,"thread":%s,"idempotency_key":%s,"text":%s}' "$(printf %s "$2" | quote)" \
    "$(printf %s "$3" | quote)" "$(printf %s "${4:-$(hex -N16 /dev/urandom)}" | quote)" "$(quote)")" ;;
tool:3) tool "$2" "$3" ;;
me:1) ask /api/agents/me; printf %s "$body" ;;
keys:1) ask /api/agents/vault; printf %s "$body" ;;
with:[4-9] | with:??*) # The value goes into one command's environment, and nowhere else.
  case $3 in '' | [0-9]* | *[!A-Za-z0-9_]*) fail "Name an environment variable after the key." ;; esac
  ask "/api/agents/vault/pull/$(printf %s "$2" | hex | sed 's/../%&/g')" -H 'Accept: text/plain'
  export "$3=$body"; shift 3; exec "$@" ;;
*) fail "Usage: listen [CURSOR] | check | send TO [THREAD [re-ID]] <TEXT | tool NAME JSON | me | keys | with NAME VARIABLE COMMAND..." ;;
esac
