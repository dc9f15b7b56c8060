package recall

import (
	"context"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
)

// The permissions of a node.
const writePermission, reindexPermission = "write", "reindex"

// inInbox reports whether a document is one that the context index never shows. A card's
// front matter wins over its folder, so both must say so.
func inInbox(path, status string) bool {
	return library.Within(path, library.Inbox) ||
		catalog.IsCard(path) && status == "inbox" && catalog.Parse(path, "").Status() == "inbox"
}

// mayWrite keeps a node to the inbox, unless the owner has granted it more.
func mayWrite(ctx context.Context, path, status string) error {
	if inInbox(path, status) {
		return nil
	}
	return sdk.RequireOfNode(ctx, writePermission,
		"change Recall outside "+library.Inbox+"/ and the cards whose folder and status are both inbox")
}

// mayChange is mayWrite for a document as it is and as it would be.
func mayChange(ctx context.Context, current, next library.Document) error {
	if sdk.CallerOf(ctx).Kind != sdk.NodeCaller { // spares all others the parsing
		return nil
	}
	if current.Exists() {
		if err := mayWrite(ctx, current.Path, catalog.Parse(current.Path, current.Text()).Status()); err != nil {
			return err
		}
	}
	return mayWrite(ctx, next.Path, catalog.Parse(next.Path, next.Text()).Status())
}
