package transfer

import (
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"html/template"
	"net/http"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
)

var (
	//go:embed page/upload.html
	pageHTML string
	//go:embed page/upload.css
	pageStyle string
	//go:embed page/upload.js
	pageScript string

	page       = template.Must(template.New("").Parse(pageHTML))
	pagePolicy = "default-src 'none'; connect-src 'self'; base-uri 'none'; form-action 'none'; " +
		"frame-ancestors 'none'; style-src " + sourceHash(pageStyle) + "; script-src " + sourceHash(pageScript)
)

func sourceHash(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

// serveUploadPage answers a browser with a page that takes the file, or that says why the link does not work.
func serveUploadPage(w http.ResponseWriter, r *http.Request, g grant, err error) {
	view := struct {
		Name, Node, Problem string
		Style               template.CSS
		Script              template.JS
	}{Name: g.name}
	view.Style, view.Script = template.CSS(pageStyle), template.JS(pageScript) //nolint:gosec // our embedded files
	status := http.StatusOK
	if err != nil {
		failed, failure := web.Explain(w, r, err)
		status, view.Problem = failed, failure.Message
	} else {
		view.Node = g.node.Record().Name
	}
	header := w.Header()
	header.Set("Content-Type", "text/html; charset=utf-8")
	header.Set("Content-Security-Policy", pagePolicy)
	header.Set("Referrer-Policy", "same-origin") // with no-referrer, a PUT's Origin may be null
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("X-Robots-Tag", "noindex")
	w.WriteHeader(status)
	_ = page.Execute(w, view) // the client has left
}
