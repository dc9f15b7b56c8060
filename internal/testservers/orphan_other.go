//go:build !linux

package testservers

import "syscall"

// Only Linux can do this.
func signalWhenOrphaned(*syscall.SysProcAttr, syscall.Signal) {}
