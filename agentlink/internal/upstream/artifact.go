package upstream

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/publish"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// republish serves an attached AgentDock, whose file_publish gives a URL that only this machine can open.
// The file becomes one of the node's own, to which the broker adds a link. Other results stay as they are.
func (c *httpClient) republish(ctx context.Context, credential string, raw mcp.Raw) mcp.Raw {
	if !bytes.Contains(raw, []byte(`"artifact_id"`)) {
		return raw
	}
	result := mcp.AsObject(raw)
	described := result.Object("structuredContent")
	id, address := described.Text("artifact_id"), described.Text("url")
	link, err := url.Parse(address)
	if err != nil || id == "" || described.Text("sha256") == "" || !c.isLocal(link) {
		return raw
	}
	content := result.Array("content")
	file, err := c.copyFile(ctx, credential, link, described)
	if err != nil {
		note := fmt.Sprintf("The URL works only on the node, which could not copy the file for a download: %v.", err)
		result.Set("content", mcp.Array(append(content, mcp.TextBlock(note))))
		return result.JSON()
	}
	described.Take("url")
	described.Set("artifact_id", mcp.Quote(file.ID))
	described.Set("expires_at", mcp.Encode(file.ExpiresAt))
	for i, block := range content {
		if text := mcp.AsObject(block).Text("text"); strings.Contains(text, id) || strings.Contains(text, address) {
			content[i] = mcp.TextBlock(string(described.JSON()))
		}
	}
	result.Set("content", mcp.Array(content))
	result.Set("structuredContent", described.JSON())
	return result.JSON()
}

// isLocal reports whether a link is of no use to a client elsewhere.
func (c *httpClient) isLocal(link *url.URL) bool {
	return wire.IsLoopback(link.Hostname()) || link.Scheme == "http" && sameOrigin(link, c.url)
}

// copyFile asks only the server's own origin, whatever host the link names, and takes only what was described.
func (c *httpClient) copyFile(
	ctx context.Context, credential string, link *url.URL, described mcp.Object,
) (publish.File, error) {
	link.Scheme, link.Host = c.url.Scheme, c.url.Host
	size, _ := strconv.ParseInt(string(described.Get("size_bytes")), 10, 64) // a wrong one fails the checksum
	expires, _ := time.Parse(time.RFC3339, described.Text("expires_at"))     // without one, the default applies
	write := func(w io.Writer) error {
		resp, err := c.do(ctx, http.MethodGet, link, nil, http.Header{})
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			return &statusError{status: resp.StatusCode}
		}
		sum := sha256.New()
		if _, err := io.Copy(io.MultiWriter(w, sum), io.LimitReader(resp.Body, size)); err != nil {
			return err
		}
		if !strings.EqualFold(hex.EncodeToString(sum.Sum(nil)), described.Text("sha256")) {
			return errors.New("its content does not match its checksum")
		}
		return nil
	}
	return c.session.opts.Files.Add(ctx, publish.Source{
		Name: described.Text("filename"), Archive: described.Flag("archive"), Write: write, Credential: credential,
		Retention: max(time.Until(expires), 0),
	})
}
