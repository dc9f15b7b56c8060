package console

import (
	"crypto/sha256"
	"encoding/hex"
	"io/fs"
	"net/http"
	"sync"
)

const staticPath = homePath + "/static/"

// staticVersion is in each file's address, so that a browser can keep the files until one changes.
var staticVersion = sync.OnceValue(func() string {
	digest := sha256.New()
	names, _ := fs.Glob(files, "static/*") // the pattern is sound
	for _, name := range names {
		content, _ := files.ReadFile(name) // it was just listed
		digest.Write(content)
	}
	return hex.EncodeToString(digest.Sum(nil)[:6])
})

func staticURL(file string) string { return staticPath + staticVersion() + "/" + file }

func serveStatic(w http.ResponseWriter, r *http.Request) {
	if r.PathValue("version") == staticVersion() {
		w.Header().Set("Cache-Control", "max-age=31536000, immutable")
	}
	static, _ := fs.Sub(files, "static") // the name is sound
	http.StripPrefix(staticPath+r.PathValue("version"), http.FileServerFS(static)).ServeHTTP(w, r)
}
