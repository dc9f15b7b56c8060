//go:build !linux

// Bench measures Nexusd beside its peers, on Linux.
package main

import (
	"fmt"
	"os"
)

func main() {
	fmt.Fprintln(os.Stderr, "bench: this needs Linux, for /proc and network namespaces")
	os.Exit(1)
}
