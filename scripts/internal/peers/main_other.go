//go:build !linux

// Peers compares real MCP servers through a tunnel with their direct answers, on Linux.
package main

import (
	"fmt"
	"os"
)

func main() {
	fmt.Fprintln(os.Stderr, "peers: this needs Linux, for /proc")
	os.Exit(1)
}
