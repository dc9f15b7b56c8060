package console

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/transfer"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	filesPerPage = 200
	// downloadSeconds is how long the node keeps the snapshot that a download reads.
	downloadSeconds = 6 * 60 * 60
)

// callFileTool calls one of the node's file tools as the user, and returns its structured result.
func (n nodeRequest) callFileTool(ctx context.Context, tool string, arguments map[string]any) (object, error) {
	arguments["node_id"] = n.Node.ID
	var resultMemory memory.Reservation
	defer resultMemory.Release()
	result, err := n.admin.Call(ctx, call.Request{
		Tool: tool, Arguments: mcp.Encode(arguments), Memory: &resultMemory,
	})
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		result = mcp.AsObject(mcp.ErrorResult(refused.Error()))
	} else if err != nil {
		return nil, err
	}
	if !result.Flag("isError") {
		return object(result).Object("structuredContent"), nil
	}
	var texts []string
	for _, block := range object(result).List("content") {
		texts = append(texts, block.Text("text"))
	}
	return nil, fault.New(fault.InvalidArgument, "%s: %.500s", n.Node.Name,
		strings.Replace(strings.Join(texts, " "), "set overwrite", `tick "Replace files that exist"`, 1))
}

// mayCall is false if the user's reach leaves a tool of the node out.
func (n nodeRequest) mayCall(tool string) bool {
	return n.ManagesServers(n.Node) || slices.Contains(n.Node.Tools, tool)
}

// folderLink is a share, or a folder on the way to the one that is shown.
type folderLink struct {
	Name, Path     string
	Writable, Here bool
}

// fileRow is an entry of a folder, or a match of a search.
type fileRow struct {
	object
	Name, Path string
}

func loadFiles(ctx context.Context, n nodeRequest) (map[string]any, error) {
	noShares := map[string]any{"NoShares": true}
	if n.Node.CallsBack() { // an AgentDock's list_dir is another tool
		return noShares, nil
	}
	first, err := n.callFileTool(ctx, "list_dir", map[string]any{"max_entries": 1})
	if err != nil && !slices.Contains(n.Node.Tools, "list_dir") {
		return noShares, nil
	} else if err != nil {
		return nil, err
	}
	offset, _ := strconv.ParseUint(n.Query("offset"), 10, 31) // anything else is the first page
	listing, err := n.callFileTool(ctx, "list_dir",
		map[string]any{"path": n.Query("path"), "offset": offset, "max_entries": filesPerPage})
	if err != nil {
		return nil, err
	}
	dir := listing.Text("path")
	shares, trail := n.locateFolder(first, dir)
	content := map[string]any{
		"Path": dir, "Shares": shares, "Trail": trail, "Downloads": n.mayCall(wire.PublishTool),
		"Writable": listing.Text("writable") == "true" && n.mayCall(wire.UploadTool),
	}
	if search := strings.TrimSpace(n.Query("q")); search != "" {
		return content, n.findFiles(ctx, content, dir, search)
	}
	var rows []fileRow
	for _, entry := range listing.List("entries") {
		rows = append(rows, fileRow{entry, entry.Text("name"), n.joinPath(dir, entry.Text("name"))})
	}
	content["Rows"] = rows
	if next := listing.Text("next_offset"); next != "" {
		content["Next"] = n.Link(filesPath, "path", dir, "offset", next)
	}
	return content, nil
}

// findFiles adds the files below dir whose names hold a text, or match a glob.
func (n nodeRequest) findFiles(ctx context.Context, content map[string]any, dir, search string) error {
	glob := search
	if !strings.ContainsAny(search, "*?") {
		glob = "*" + strings.NewReplacer(`\`, `\\`, "[", `\[`, "{", `\{`, "}", `\}`).Replace(search) + "*"
	}
	found, err := n.callFileTool(ctx, "file_find",
		map[string]any{"path": dir, "name": glob, "cursor": n.Query("cursor"), "max_results": filesPerPage})
	var rows []fileRow
	for _, match := range found.List("matches") {
		below, _ := n.below(dir, match.Text("path"))
		rows = append(rows, fileRow{match, below, match.Text("path")})
	}
	content["Rows"] = rows
	if next := found.Text("next_cursor"); next != "" {
		content["Next"] = n.Link(filesPath, "path", dir, "q", search, "cursor", next)
	}
	return err
}

func (n nodeRequest) separator() string {
	if n.Node.OS == "windows" {
		return `\`
	}
	return "/"
}

func (n nodeRequest) joinPath(dir, name string) string {
	return strings.TrimSuffix(dir, n.separator()) + n.separator() + name
}

// below returns the rest of a path that is dir, or lies in it.
func (n nodeRequest) below(dir, path string) (rest string, ok bool) {
	if path == dir {
		return "", true
	}
	return strings.CutPrefix(path, n.joinPath(dir, ""))
}

// locateFolder returns the node's shares, and the way to dir from the innermost that holds it.
// first is the listing of the first share, which names the others if there are any.
func (n nodeRequest) locateFolder(first object, dir string) (shares, trail []folderLink) {
	listed := first.List("shares")
	if len(listed) == 0 {
		listed = []object{first}
	}
	top, rest := dir, ""
	inShare := false
	for _, share := range listed {
		path := share.Text("path")
		name := cmp.Or(path[strings.LastIndex(path, n.separator())+1:], path)
		shares = append(shares, folderLink{Name: name, Path: path, Writable: share.Text("writable") == "true"})
		if below, ok := n.below(path, dir); ok && (!inShare || len(path) > len(top)) {
			top, rest, inShare = path, below, true
		}
	}
	for i := range shares {
		shares[i].Here = shares[i].Path == top
	}
	trail = []folderLink{{Name: top, Path: top}}
	for name := range strings.SplitSeq(rest, n.separator()) {
		if name != "" {
			trail = append(trail, folderLink{Name: name, Path: n.joinPath(trail[len(trail)-1].Path, name)})
		}
	}
	trail[len(trail)-1].Here = true
	return shares, trail
}

func downloadFile(n nodeRequest) error {
	published, err := n.callFileTool(n.Context(), wire.PublishTool,
		map[string]any{"path": n.PostFormValue("path"), "retention_seconds": downloadSeconds})
	if err != nil {
		return err
	}
	return n.sendLink(published)
}

func uploadFile(n nodeRequest) error {
	size, err := strconv.ParseInt(n.PostFormValue("size"), 10, 64)
	if err != nil {
		return errBadForm
	}
	upload, err := n.callFileTool(n.Context(), wire.UploadTool, map[string]any{
		"path": n.joinPath(n.PostFormValue("path"), n.PostFormValue("name")), "size_bytes": size,
		"modified": n.PostFormValue("modified"), "overwrite": n.Checked("overwrite", "yes"),
	})
	if err != nil {
		return err
	}
	return n.sendLink(upload)
}

// sendLink gives the script a result's link, or sends a browser without it there.
// It leaves out the host, so that the link works at whatever address the console is open.
func (n nodeRequest) sendLink(result object) error {
	link, err := transfer.LinkPath(result.Text("url"))
	if err != nil {
		return err
	}
	if n.isFragment() {
		return n.show("filelink.html", map[string]any{"Link": link, "Received": result.Number("received_bytes")})
	}
	return n.redirect(link)
}
