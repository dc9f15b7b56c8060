// Package e2e tests the product through real sockets and real processes.
package e2e
