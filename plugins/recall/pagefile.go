package recall

import (
	"cmp"
	"mime"
	"net/http"
	"path"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk/page"
)

// imageTypes are those that a browser shows. Any other file is sent as plain bytes.
var imageTypes = map[string]string{
	".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".gif": "image/gif", ".webp": "image/webp",
	".avif": "image/avif", ".bmp": "image/bmp", ".svg": "image/svg+xml",
}

func imageType(name string) string { return imageTypes[strings.ToLower(path.Ext(name))] }

func isImage(name string) bool { return imageType(name) != "" }

// fileOf is the URL of a file's bytes. The console gives up on a slow answer unless it is told to wait.
func fileOf(target string) string {
	return page.Link(libraryPage+"/file", "path", target, "wait", "yes")
}

// offer starts an answer that the browser saves, or shows as an image, and never runs.
func offer(w http.ResponseWriter, name string, size int64) {
	w.Header().Set("Content-Type", cmp.Or(imageType(name), "application/octet-stream"))
	w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": name}))
	w.Header().Set("Content-Length", strconv.FormatInt(size, 10))
}

func serveFile(w http.ResponseWriter, req *http.Request) error {
	target, err := library.CleanPath(req.FormValue("path"))
	if err != nil {
		return err
	}
	d, err := library.Get(req.Context(), target)
	if err := cmp.Or(err, d.Missing()); err != nil {
		return err
	}
	offer(w, path.Base(target), int64(d.Size))
	_ = d.CopyTo(req.Context(), w) // the browser sees that the length is wrong
	return nil
}
