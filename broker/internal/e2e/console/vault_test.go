package console

import (
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestAnAttachmentIsTheOwnersAloneAndNeverAPage(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	const markup = "<script>alert(1)</script>"
	d.Sh("mkdir vault && printf '" + markup + "' | tee vault/a.svg vault/a.html && nexusd recall import vault --into v")
	web := d.SignInOwner()
	for name, kind := range map[string]string{"a.svg": "image/svg+xml", "a.html": "application/octet-stream"} {
		target := "/recall/library/file?path=recall/v/" + name
		got := web.Get(target)
		check.Equal(t, "the bytes", got.Body, markup)
		for header, want := range map[string]string{
			"Content-Type": kind, "Content-Disposition": "attachment; filename=" + name,
			"Content-Security-Policy": "sandbox; default-src 'none'", "X-Content-Type-Options": "nosniff",
		} {
			check.Equal(t, header, got.Header.Get(header), want)
		}
		check.Equal(t, "signed out", d.NewWebClient().Get(target).Status, http.StatusSeeOther)
		check.Lacks(t, d.Get(target).Body, markup)
	}
}
