//go:build !linux

// Soak tests Nexusd under faults and at its limits, on Linux.
package main

import (
	"fmt"
	"os"
)

func main() {
	fmt.Fprintln(os.Stderr, "soak: this needs Linux, for /proc")
	os.Exit(1)
}
