package e2e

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
)

func clientDocument(id string) string {
	return encode(map[string]any{
		"client_id": id, "client_name": "Described", "redirect_uris": []string{redirectURI},
		"token_endpoint_auth_method": "private_key_jwt", "logo_uri": "https://example.com/logo",
	})
}

// The test says what each lookup yields. Whatever address is then dialled, its own server answers.
func TestClientDocumentsAreFetchedOnlyForTheOwnerAndFromPublicAddresses(t *testing.T) {
	t.Parallel()
	site := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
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
	defer site.Close()
	const public = "93.184.215.14"
	answers, looked, dialled := make(chan string, 1), make(chan string, 99), make(chan string, 99)
	w := newWorld(t, func(c *broker.Config) {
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
				return net.Dial("tcp", site.Listener.Addr().String())
			},
		}
		c.ClientDocuments.Roots.AddCert(site.Certificate())
	})
	v, a := w.newOwner(), app{client: w.as(""), ID: "https://example.com/client.json"}
	equal(t, "a stranger", w.as("").get(a.request()).status, 303)
	equal(t, "the token endpoint", a.exchange("nxo_0").Error, "invalid_grant")
	equal(t, "lookups for strangers", len(looked), 0)

	for _, answer := range []string{
		"127.0.0.1", "0.0.0.0", "10.0.0.1", "172.16.0.1", "192.168.1.1", "169.254.0.1", "100.64.0.1", "198.18.0.1",
		"224.0.0.1", "255.255.255.255",
		"::1", "::", "fe80::1", "fd00::1", "ff02::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001::1",
		public + " 10.0.0.1", "",
	} {
		answers <- answer
		contains(t, answer+v.get(a.request()).body, "not a public address")
	}
	equal(t, "dials so far", len(dialled), 0)

	for path, want := range map[string]string{
		"/moved": "HTTP 302", "/large": "over 16 KiB", "/impostor": "another client_id",
	} {
		answers <- public
		contains(t, v.get(a.request("client_id", "https://example.com"+path)).body, want)
		equal(t, "the address that was judged", receive(t, dialled), public+":443")
	}
	answers <- public
	page := v.get(a.request()).body
	contains(t, page, "Described", "Published by example.com")
	lacks(t, page, "logo")
	granted := v.grant(a)
	equal(t, "fetched once", len(dialled), 1)

	pinned := filepath.Join(t.TempDir(), "client.json")
	must(os.WriteFile(pinned, []byte("\ufeff"+clientDocument("https://pinned.example/c")+"\r\n"), 0o600))
	w.stop()
	w.config.ClientDocuments.NoFetch, w.config.ClientDocuments.Pinned = true, []string{pinned}
	w.start()
	contains(t, w.get("/.well-known/oauth-authorization-server").body, `"client_id_metadata_document_supported":false`)
	contains(t, v.get(a.request()).body, "fetches none")
	equal(t, "an earlier grant", w.opens(a.refresh(granted.Refresh).Access), true)
	equal(t, "a pinned one", w.opens(v.grant(app{client: a.client, ID: "https://pinned.example/c"}).Access), true)
}
