package console

import (
	"mime"
	"net/http"
)

// isDownload reports whether a plugin's answer is a file for the browser to save, and no page.
func isDownload(status int, header http.Header) bool {
	disposition, _, _ := mime.ParseMediaType(header.Get("Content-Disposition"))
	return status == http.StatusOK && disposition == "attachment"
}

// startDownload passes on only what describes the file. A sign-in counts on this origin, so nothing in the
// file may run here, whatever its type.
func (r *request) startDownload(header http.Header) {
	for _, name := range []string{"Content-Type", "Content-Disposition", "Content-Length"} {
		r.w.Header()[name] = header[name]
	}
	r.w.Header().Set("Content-Security-Policy", "sandbox; default-src 'none'")
	r.w.Header().Set("X-Accel-Buffering", "no")
	r.w.WriteHeader(http.StatusOK)
}
