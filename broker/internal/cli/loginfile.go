package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"path/filepath"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/private"
	"github.com/nexusd/nexusd/internal/trust"
)

// savedLogin is what "nexusd login" leaves on this machine. A user has one at a time.
type savedLogin struct {
	URL   string `json:"url"`
	Token string `json:"token"`
	// CA is the certificate, in PEM, that --ca-pin named. No other is then trusted.
	CA string `json:"ca,omitempty"`
}

func loginPath() string { return filepath.Join(cliutil.LoginDir(), "login.json") }

// readLogin returns nil if there is none.
func readLogin() (*savedLogin, error) {
	if cliutil.LoginDir() == "" {
		return nil, nil
	}
	data, err := private.ReadFile(loginPath())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("cannot read your login: %w", err)
	}
	var login savedLogin
	if data, err = readText(bytes.NewReader(data)); err != nil || json.Unmarshal(data, &login) != nil {
		return nil, errDamagedLogin()
	}
	address, err := parseBrokerURL(login.URL)
	if err != nil || login.Token == "" {
		return nil, errDamagedLogin()
	}
	login.URL = address.String()
	return &login, nil
}

func errDamagedLogin() error {
	return fmt.Errorf(`%s is damaged; "nexusd login URL" replaces it, and "nexusd logout --force" removes it`,
		loginPath())
}

// checkBroker requires a login, which may be nil, to be to the broker that --broker names, if it names one.
func checkBroker(login *savedLogin, broker string) error {
	if broker == "" {
		return nil
	}
	address, err := parseBrokerURL(broker)
	switch {
	case err != nil:
		return fmt.Errorf("--%s or %s: %w", brokerFlag, brokerVariable, err)
	case login == nil:
		return fmt.Errorf(`you are not logged in; run "nexusd login %s"`, address)
	case login.URL != address.String():
		return fmt.Errorf(`you are logged in to %s; "nexusd login %s" replaces that login`, login.URL, address)
	}
	return nil
}

// ownPage matches an address that someone has copied from a browser or an MCP client, and captures its origin.
var ownPage = lazyregexp.New(`(?i)^([^/]+//[^/?#]+)/+(?:console|mcp|nodes|v1)(?:[/?#].*)?$`)

// parseBrokerURL gives each address one spelling. A bare name means HTTPS.
func parseBrokerURL(text string) (*url.URL, error) {
	if text = strings.TrimSpace(text); !strings.Contains(text, "://") {
		text = "https://" + text
	}
	address, err := trust.ParseEndpoint(ownPage.ReplaceAllString(text, "$1"), "login")
	if err != nil {
		return nil, err
	}
	defaultPort := map[string]string{"https": ":443", "http": ":80"}[address.Scheme]
	origin := &url.URL{Scheme: address.Scheme, Host: strings.TrimSuffix(strings.ToLower(address.Host), defaultPort)}
	if address.Path != "" {
		return nil, fmt.Errorf("a broker's URL has no path; use %s", origin)
	}
	return origin, nil
}

func (l *savedLogin) client() (*api.Client, error) {
	address, err := parseBrokerURL(l.URL)
	trusted, ok := trust.TLS(l.CA)
	if err != nil || !ok {
		return nil, errDamagedLogin()
	}
	remote := api.NewRemote(address, trusted)
	remote.Token = l.Token
	return &api.Client{Remote: remote}, nil
}
