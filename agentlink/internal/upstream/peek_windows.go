package upstream

import "net"

// Windows has no cheap check of an idle socket, so it uses net/http's transport.
const canPeek = false

func stillOpen(*net.TCPConn) bool { return false }
