package auth

import (
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func clientDocument(id string) string {
	return must.Encode(map[string]any{
		"client_id": id, "client_name": "Described", "redirect_uris": []string{testbed.RedirectURI},
		"token_endpoint_auth_method": "private_key_jwt", "logo_uri": "https://example.com/logo",
	})
}

// The test says what each lookup yields. Whatever address is then dialled, its own server answers.
func TestClientDocumentsAreFetchedOnlyForTheOwnerAndFromPublicAddresses(t *testing.T) {
	t.Parallel()
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch id := "https://" + r.Host + r.URL.Path; r.URL.Path {
		case "/moved":
			http.Redirect(w, r, "/client.json", http.StatusFound)
		case "/large":
			fmt.Fprint(w, clientDocument(id), strings.Repeat(" ", 20<<10))
		case "/impostor":
			fmt.Fprint(w, clientDocument("https://other.example/client.json"))
		default:
			fmt.Fprint(w, clientDocument(id))
		}
	}))
	defer server.Close()
	const public = "93.184.215.14"
	answers := make(chan string, testbed.BrokerCount())
	looked := make(chan string, 99)
	dialled := make(chan string, 99)
	b := testbed.NewBroker(t, func(c *broker.Config) {
		c.ClientDocuments = broker.ClientDocuments{
			Roots: x509.NewCertPool(),
			Resolve: func(_ context.Context, _, host string) (addresses []netip.Addr, _ error) {
				looked <- host
				for text := range strings.FieldsSeq(<-answers) {
					addresses = append(addresses, netip.MustParseAddr(text))
				}
				return addresses, nil
			},
			Dial: func(_ context.Context, _, address string) (net.Conn, error) {
				dialled <- address
				return net.Dial("tcp", server.Listener.Addr().String())
			},
		}
		c.ClientDocuments.Roots.AddCert(server.Certificate())
	})
	web := b.SignInOwner()
	app := testbed.OAuthClient{Client: b.WithToken(""), ID: "https://example.com/client.json"}
	check.Equal(t, "a stranger", b.WithToken("").Get(app.AuthorizeURL()).Status, 303)
	check.Equal(t, "the token endpoint", app.Exchange("nxo_0").Error, "invalid_grant")
	check.Equal(t, "lookups for strangers", len(looked), 0)

	for _, answer := range []string{
		"127.0.0.1", "0.0.0.0", "10.0.0.1", "172.16.0.1", "192.168.1.1", "169.254.0.1", "100.64.0.1", "198.18.0.1",
		"224.0.0.1", "255.255.255.255",
		"::1", "::", "fe80::1", "fd00::1", "ff02::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001::1",
		public + " 10.0.0.1", "",
	} {
		answers <- answer
		check.Contains(t, answer+web.Get(app.AuthorizeURL()).Body, "not a public address")
	}
	check.Equal(t, "dials so far", len(dialled), 0)

	for path, want := range map[string]string{
		"/moved": "HTTP 302", "/large": "over 16 KiB", "/impostor": "another client_id",
	} {
		answers <- public
		check.Contains(t, web.Get(app.AuthorizeURL("client_id", "https://example.com"+path)).Body, want)
		check.Equal(t, "the address that was checked", check.Receive(t, dialled), public+":443")
	}
	for range testbed.BrokerCount() { // each has a cache of its own
		answers <- public
		page := web.Get(app.AuthorizeURL()).Body
		check.Contains(t, page, "Described", "Published by example.com")
		check.Lacks(t, page, "logo")
	}
	granted := web.Grant(app)
	check.Equal(t, "fetched once", len(dialled), testbed.BrokerCount())

	pinned := filepath.Join(t.TempDir(), "client.json")
	must.Do(os.WriteFile(pinned, []byte("\ufeff"+clientDocument("https://pinned.example/c")+"\r\n"), 0o600))
	b.Stop()
	b.Config.ClientDocuments.NoFetch = true
	b.Config.ClientDocuments.Pinned = []string{pinned}
	b.Start()
	check.Contains(t, b.Get("/.well-known/oauth-authorization-server").Body,
		`"client_id_metadata_document_supported":false`)
	check.Contains(t, web.Get(app.AuthorizeURL()).Body, "fetches none")
	check.Equal(t, "an earlier grant", b.Accepts(app.Refresh(granted.Refresh).Access), true)
	check.Equal(t, "a pinned one",
		b.Accepts(web.Grant(testbed.OAuthClient{Client: app.Client, ID: "https://pinned.example/c"}).Access), true)
}
