package directio

import (
	"context"
	"net"
	"os"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"
)

// It needs a process of its own, with one processor and no timer that would wake the monitor.
func TestWorkThatARequestStartsIsPreempted(t *testing.T) {
	const variable = "DIRECTIO_TEST_ADDRESS"
	if address := os.Getenv(variable); address != "" {
		workOnRequests(t, address)
		return
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		defer conn.Close()
		for one := []byte{1}; err == nil; _, err = conn.Read(one) {
			time.Sleep(2 * maxUnmonitored) // for the monitor to fall asleep
			_, _ = conn.Write(one)
		}
	}()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second) // the monitor wakes by itself after a minute
	defer cancel()
	child := exec.CommandContext(ctx, os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"="+listener.Addr().String(), "GOMAXPROCS=1")
	if out, err := child.CombinedOutput(); err != nil {
		t.Fatalf("other goroutines did not run beside the work: %v\n%s", err, out)
	}
}

// workOnRequests answers each byte after work that ends only when another goroutine has run.
func workOnRequests(t *testing.T, address string) {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	conn = wrap(conn)
	for range 2 {
		one := []byte{0}
		if _, err := conn.Read(one); err != nil {
			t.Fatal(err)
		}
		var ran atomic.Bool
		go ran.Store(true)
		for !ran.Load() { //nolint:revive // this is the work
		}
		if _, err := conn.Write(one); err != nil {
			t.Fatal(err)
		}
	}
}
