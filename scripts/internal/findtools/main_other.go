//go:build !linux

// Findtools measures the ranking of fleet_tools on real servers, on Linux.
package main

import (
	"fmt"
	"os"
)

func main() {
	fmt.Fprintln(os.Stderr, "find-tools: this needs Linux, for /proc")
	os.Exit(1)
}
