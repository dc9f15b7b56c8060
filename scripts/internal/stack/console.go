//go:build linux

package stack

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// SlowestPage signs in to the console, and returns the longest of the pages' median times. Call it once.
func (n *Nexusd) SlowestPage(ctx context.Context, paths ...string) (slowest time.Duration, err error) {
	const samples = 9
	password := rand.Text()
	setUp := n.Command(ctx, "admin", "init", "admin", "--password-stdin")
	setUp.Stdin = strings.NewReader(password)
	if _, err := proc.Output(setUp); err != nil {
		return 0, err
	}
	jar, _ := cookiejar.New(nil) // it never fails
	browser := &http.Client{Jar: jar, Timeout: startTimeout, Transport: &http.Transport{
		TLSClientConfig: n.target.TLS,
		DialContext:     func(_ context.Context, _, address string) (net.Conn, error) { return n.target.Dial(address) },
	}}
	defer browser.CloseIdleConnections()
	if err := readPage(browser.PostForm(n.Endpoint()+"/console/sign-in", url.Values{"user": {"admin"}, "password": {password}})); err != nil {
		return 0, err
	}
	for _, path := range paths {
		var times []time.Duration
		for range samples {
			start := time.Now()
			if err := readPage(browser.Get(n.Endpoint() + path)); err != nil {
				return 0, err
			}
			times = append(times, time.Since(start))
		}
		slices.Sort(times)
		slowest = max(slowest, times[samples/2])
	}
	return slowest, nil
}

func readPage(response *http.Response, err error) error {
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK || response.Request.URL.Path == "/console/sign-in" {
		return fmt.Errorf("the console answered %s at %s", response.Status, response.Request.URL.Path)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}
