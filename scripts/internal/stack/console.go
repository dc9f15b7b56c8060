//go:build linux

package stack

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
)

// SlowestPage signs in to the console, and returns the longest of the pages' median times. Call it once.
func (b *Broker) SlowestPage(ctx context.Context, paths ...string) (slowest time.Duration, err error) {
	if err := b.CreateOwner(ctx); err != nil {
		return 0, err
	}
	browser := *b.Client(0).HTTP
	browser.Jar, _ = cookiejar.New(nil) // it never fails
	defer browser.CloseIdleConnections()
	form := url.Values{"user": {"admin"}, "password": {b.APIToken}}
	if err := readPage(browser.PostForm(b.Endpoint()+"/console/sign-in", form)); err != nil {
		return 0, err
	}
	for _, path := range paths {
		median, err := load.MedianTime(9, func() error { return readPage(browser.Get(b.Endpoint() + path)) })
		if err != nil {
			return 0, err
		}
		slowest = max(slowest, median)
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
