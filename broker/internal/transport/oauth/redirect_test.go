package oauth

import (
	"strings"
	"testing"
)

func TestOnlyDangerousSchemesAreRefused(t *testing.T) {
	for safe, uris := range map[bool]string{
		true: `warp://mcp/cb raycast://oauth vscodium://a.b/cb zed://cb com.example.app:/cb msauth.app://auth
			https://client.example/cb?next=https://client.example/ http://[::1]:9/cb`,
		false: `JavaScript:alert(1) vbscript:x data:text/html,x blob:x file:///etc c:/a view-source:x about:blank
			ftp://a.example wss://a.example smb://a.example/s git+ssh://a.example mailto:a@a.example web+app:x
			microsoft-edge:a.example googlechromes://a.example x-safari-https://a.example intent://a.example
			app://open?url=HTTPS%3A%2F%2Fa.example app:https://a.example ms-msdt:/id search-ms:query=x
			itms-services://?action=x //a.example/cb /cb http://a.example https:cb warp://cb#f
			urn:ietf:wg:oauth:2.0:oob localhost:8080/cb`,
	} {
		for uri := range strings.FieldsSeq(uris) {
			if isSafeRedirect(uri) != safe {
				t.Errorf("%s is safe: %t", uri, !safe)
			}
		}
	}
}
