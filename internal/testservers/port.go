package testservers

import (
	"fmt"
	"net"
	"os"
	"sync"
)

// The ports of FreePort, and their claims, lie below the range from which the system picks.
const (
	firstPort = 20_000
	portCount = 6_000
)

var portClaims struct {
	sync.Mutex
	held []net.Listener
}

// FreePort returns a port for a listener whose address must be known before it exists. So that no other test, in any
// process, gets the same port meanwhile, this process listens on port+portCount until it ends.
func FreePort() int {
	portClaims.Lock()
	defer portClaims.Unlock()
	for i := range portCount {
		port := firstPort + (os.Getpid()+i)%portCount
		claim, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port+portCount))
		if err != nil {
			continue
		}
		portClaims.held = append(portClaims.held, claim)
		if listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			_ = listener.Close() // it has accepted nothing
			return port
		}
	}
	panic("no port is free")
}
