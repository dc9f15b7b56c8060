//go:build linux

package stack

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
)

const signInPath = "/console/sign-in"

var csrfField = regexp.MustCompile(`name="csrf_token" value="([^"]+)"`)

// Browser is signed in to the console.
type Browser struct {
	http           http.Client
	endpoint, csrf string
}

// SignIn makes the owner's account, and signs in to it. Call it once.
func (b *Broker) SignIn(ctx context.Context) (*Browser, error) {
	if err := b.CreateOwner(ctx); err != nil {
		return nil, err
	}
	return b.enter(signInPath, url.Values{"user": {"admin"}, "password": {b.APIToken}})
}

// Join accepts a user's invitation.
func (b *Broker) Join(name, invitation string) (*Browser, error) {
	form := url.Values{"user": {name}, "new_password": {b.APIToken}, "repeated": {b.APIToken}}
	return b.enter(strings.TrimPrefix(invitation, b.Endpoint()), form)
}

func (b *Broker) enter(path string, form url.Values) (*Browser, error) {
	browser := &Browser{http: *b.Client(0).HTTP, endpoint: b.Endpoint()}
	browser.http.Jar, _ = cookiejar.New(nil) // it never fails
	page, err := browser.Post(path, form)
	if err != nil {
		return nil, err
	}
	field := csrfField.FindStringSubmatch(page)
	if field == nil {
		return nil, fmt.Errorf("the form at %.20s signed nobody in", path)
	}
	browser.csrf = field[1]
	return browser, nil
}

// Get returns a page.
func (b *Browser) Get(path string) (string, error) { return readPage(b.http.Get(b.endpoint + path)) }

// Post submits a form, and returns the page that follows.
func (b *Browser) Post(path string, form url.Values) (string, error) {
	form.Set("csrf_token", b.csrf)
	return readPage(b.http.PostForm(b.endpoint+path, form))
}

func readPage(response *http.Response, err error) (string, error) {
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK || response.Request.URL.Path == signInPath {
		return "", fmt.Errorf("the console answered %s at %s", response.Status, response.Request.URL.Path)
	}
	page, err := io.ReadAll(response.Body)
	return string(page), err
}

// SlowestPage signs in to the console, and returns the longest of the pages' median times. Call it once.
func (b *Broker) SlowestPage(ctx context.Context, paths ...string) (slowest time.Duration, err error) {
	browser, err := b.SignIn(ctx)
	if err != nil {
		return 0, err
	}
	defer browser.http.CloseIdleConnections()
	for _, path := range paths {
		median, err := load.MedianTime(9, func() error {
			_, err := browser.Get(path)
			return err
		})
		if err != nil {
			return 0, err
		}
		slowest = max(slowest, median)
	}
	return slowest, nil
}
