package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"path/filepath"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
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
	if json.Unmarshal(data, &login) != nil || login.Token == "" {
		return nil, errDamagedLogin()
	}
	return &login, nil
}

func errDamagedLogin() error {
	return fmt.Errorf(`%s is damaged; "nexusd login URL" replaces it`, loginPath())
}

// readLoginTo is readLogin for the value of --broker. If that is not empty, the login must be to it.
func readLoginTo(broker string) (*savedLogin, error) {
	login, err := readLogin()
	if broker == "" || err != nil {
		return login, err
	}
	address, err := parseBrokerURL(broker)
	switch {
	case err != nil:
		return nil, fmt.Errorf("--%s: %w", brokerFlag, err)
	case login == nil:
		return nil, fmt.Errorf(`you are not logged in; run "nexusd login %s"`, address)
	case login.URL != address.String():
		return nil, fmt.Errorf(`you are logged in to %s; "nexusd login %s" replaces that login`, login.URL, address)
	}
	return login, nil
}

// parseBrokerURL gives each address one spelling. A bare name means HTTPS.
func parseBrokerURL(text string) (*url.URL, error) {
	if text = strings.TrimSpace(text); !strings.Contains(text, "://") {
		text = "https://" + text
	}
	address, err := trust.ParseEndpoint(text, "login")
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
