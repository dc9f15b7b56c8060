// Package e2e and the packages below it, one for each topic, test the product through real sockets and real
// processes. Package testbed starts those.
package e2e
