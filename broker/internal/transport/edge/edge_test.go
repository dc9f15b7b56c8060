package edge

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/rs/zerolog"
)

func TestUnsafeOrUnclearSettingsAreRefused(t *testing.T) {
	for want, configs := range map[string][]Config{
		"would expose tokens": {
			{Listen: ":80"}, {Listen: "0.0.0.0:80"}, {Listen: "[::]:80"},
			{Listen: "192.0.2.1:80", PublicURL: "https://a.example"},
		},
		"no path, query": {
			{PublicURL: "https://a.example/x"}, {PublicURL: "https://a.example?"}, {PublicURL: "https://a.example/#"},
			{PublicURL: "https://u:p@a.example"},
		},
		"must be a URL":   {{PublicURL: "a.example"}, {PublicURL: "ftp://a.example"}},
		"not a host name": {{PublicURL: "https://"}, {PublicURL: "https://a;b"}, {PublicURL: "https://$(x)"}},
		"must start with https://": {
			{PublicURL: "http://a.example"}, {PublicURL: "http://localhost", SelfSigned: true},
		},
		"choose one": {
			{Domain: "a.example", SelfSigned: true}, {TLSCert: "c", TLSKey: "k", SelfSigned: true},
		},
		"go together":             {{TLSCert: "c"}, {TLSKey: "k"}},
		"bare name":               {{Domain: "https://a.example"}, {Domain: "a.example:443"}, {Domain: "*.example"}},
		"will be for --domain":    {{Domain: "a.example", PublicURL: "https://b.example"}},
		"--listen takes":          {{Listen: "8080"}},
		"--trusted-proxies takes": {{TrustedProxies: []string{"nginx"}}},
	} {
		for _, config := range configs {
			if err := config.Check(); !strings.Contains(fmt.Sprint(err), want) {
				t.Errorf("%+v: got %v, want %q", config, err, want)
			}
		}
	}
}

func TestThePublicURLIsWrittenOneWay(t *testing.T) {
	for given, want := range map[string]string{
		"HTTPS://Nexus.Example.com:443/": "https://nexus.example.com",
		"https://bücher.example.:8443":   "https://xn--bcher-kva.example:8443",
		"https://[2001:DB8::1]":          "https://[2001:db8::1]", "http://localhost:80": "http://localhost",
	} {
		if s, err := (Config{PublicURL: " " + given + "\r"}).parse(); err != nil || s.public.String() != want {
			t.Errorf("%q: got %v, %v", given, s.public, err)
		}
	}
	e, err := Open(Config{Listen: "localhost:0", SelfSigned: true}, Home{DataDir: t.TempDir()}, zerolog.Nop())
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	if want := fmt.Sprint("https://localhost:", port(e.Listener)); e.PublicURL() != want {
		t.Errorf("got %s, want %s", e.PublicURL(), want)
	}
}

func TestPlainHTTPIsTakenOnlyFromTrustedProxies(t *testing.T) {
	s, err := Config{Listen: ":80", PublicURL: "https://example.com", TrustedProxies: []string{"192.0.2.0/24"}}.parse()
	if err != nil {
		t.Fatal(err)
	}
	for peer, allowed := range map[string]bool{
		"192.0.2.9:1": true, "[::ffff:192.0.2.9]:1": true, "127.0.0.1:1": true, "198.51.100.1:1": false,
	} {
		r := httptest.NewRequest(http.MethodGet, "http://example.com/", nil)
		r.RemoteAddr, r.Header["X-Forwarded-For"] = peer, []string{"192.0.2.1"}
		if _, err := s.check(r, func(*http.Request) Access { return OwnPages }); (err == nil) != allowed {
			t.Errorf("%s: %v", peer, err)
		}
	}
}

func TestAllowedOriginsAreWrittenAsBrowsersSendThem(t *testing.T) {
	for given, want := range map[string]string{
		"HTTPS://App.Example:443/": "https://app.example", "http://[::1]:6274": "http://[::1]:6274",
		"https://bücher.example": "https://xn--bcher-kva.example", "chrome-extension://abc/": "chrome-extension://abc",
		"*": "name each origin", "null": "name each origin", "https://*.example": "name each origin",
		"https://app.example/chat": "no path", "https://app.example?": "no path", "https://u@app.example": "no path",
		"app.example": "takes an origin", "localhost:3000": "takes an origin", "file://": "takes an origin",
	} {
		s, err := Config{AllowedOrigins: []string{given}}.parse()
		if err == nil && s.origins[0] != want || err != nil && !strings.Contains(err.Error(), want) ||
			(err == nil) != strings.Contains(want, "://") {
			t.Errorf("%q: got %v, %v", given, s.origins, err)
		}
	}
}
