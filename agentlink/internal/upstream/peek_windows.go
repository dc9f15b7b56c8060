package upstream

import "net"

// Windows has no cheap look at an idle socket, so net/http's transport serves.
const canPeek = false

func stillOpen(*net.TCPConn) bool { return false }
