#!/bin/sh
# Both ends of a request, with curl. Usage: orders.sh URL TOKEN_FILE
set -eu
url=$1 token=$(cat "$2")

api() {
    route=$1 && shift
    # The token goes on stdin, so that it does not show in the list of processes.
    echo "Authorization: Bearer $token" | curl --silent --show-error --fail-with-body --header @- "$url$route" "$@"
}
field() { sed "s/.*\"$1\":\"\([^\"]*\)\".*/\1/"; }

# The caller. It could exit here, and poll next week.
id=$(api '/v1/call/orders?priority=high' --data-binary 'twelve crates' | field id)

# The server.
lease=$(api '/v1/queues/orders/receive?timeout=30s' --request POST | field lease)
order=$(api "/v1/leases/$lease/body")
api "/v1/leases/$lease/reply" --data-binary "$order are on their way"

# The caller again.
api "/v1/replies/$id?timeout=30s"
echo
