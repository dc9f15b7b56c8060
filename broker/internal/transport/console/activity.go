package console

import (
	"cmp"
	"reflect"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/sdk/page"
)

const recordsPerPage = 50

// jobsShown keeps the log in reach, on a page that reloads every few seconds.
const jobsShown = 20

func showActivity(r *request) error {
	var filter []any
	param := func(name string) string {
		filter = append(filter, name, r.Query(name))
		return strings.TrimSpace(r.Query(name))
	}
	q := audit.Query{
		Who: param("who"), Node: param("node"), Tool: param("tool"), Action: param("action"), Outcome: param("outcome"),
		User: param("user"), Limit: recordsPerPage,
	}
	filtered := !reflect.DeepEqual(q, audit.Query{Limit: recordsPerPage})
	log, err := r.admin.BrowseAudit(r.Query("from"), q)
	if err != nil {
		return err
	}
	jobs := ofChosenUser(r, r.admin.Jobs(false), func(j admin.Job) string { return j.UserID })
	allowances := ofChosenUser(r, r.admin.Allowances(), func(a approval.Allowance) string { return a.UserID })
	shown := min(len(jobs), jobsShown)
	return r.show("activity.html", map[string]any{
		"Approvals": ofChosenUser(r, r.admin.Approvals(), userOfCall), "Log": log, "Filtered": filtered,
		"Jobs": jobs[:shown], "OlderJobs": len(jobs) - shown, "Allowances": allowances,
		"Rows":   r.activityRows(log.Records),
		"Newest": page.Link(activityPath, filter...),
		"Older":  page.Link(activityPath, append(filter, "from", log.Older)...),
	})
}

func cancelJob(r *request) error {
	_, err := r.admin.CancelJob(r.Context(), r.PostFormValue("id"))
	return r.reload(err, "The call is cancelled. It may have run in part.")
}

// activityRow is a record for people. Its Node is the node's present name, and FormerName the one that it had.
type activityRow struct {
	*audit.Record
	FormerName string
}

// activityRows sorts the newest first, and gives names in place of ids.
func (r *request) activityRows(records []audit.Record) (rows []activityRow) {
	names := map[string]string{}
	for _, token := range r.admin.Tokens() {
		names[token.ID] = token.Name
	}
	for _, grant := range r.admin.Grants() {
		names[grant.ID] = grant.Name
	}
	for _, record := range records {
		names[record.WhoID] = cmp.Or(names[record.WhoID], record.Who)
	}
	for _, record := range records {
		row := activityRow{Record: &record}
		row.Subject = legibleSubject(record, names)
		if node, err := r.admin.FindNode(record.NodeID); err == nil && node.Record().Name != record.Node {
			row.Node, row.FormerName = node.Record().Name, record.Node
		}
		rows = append(rows, row)
	}
	// Within the second that a row shows, the log's own order is the more exact.
	slices.SortStableFunc(rows, func(a, b activityRow) int { return cmp.Compare(b.Ended().Unix(), a.Ended().Unix()) })
	return rows
}

var (
	credentialID = lazyregexp.New(`\b(for|of) ((?:token|grant|signin|node)_[0-9a-f]{16})\b`)
	// bareID is one that no page lists, or that follows its own name.
	bareID = lazyregexp.New(`\(?\b(?:token|grant|signin|call|job)_[0-9a-f]{16}\b\)?| user_(?:[0-9a-f]{16}|first)\b`)
	// pluginCredential is the id of a credential that a plugin has issued, after its holder's name.
	pluginCredential = lazyregexp.New(` [\w-]+_[a-z2-7]{16}$`)
	digest           = lazyregexp.New(`\b([0-9a-f]{12})[0-9a-f]{52}\b`)
)

func legibleSubject(record audit.Record, names map[string]string) string {
	if record.Action == "tool.accept" { // its subject is the change's id
		return ""
	}
	if strings.Contains(record.Action, ".credential.") {
		return pluginCredential.ReplaceAllString(record.Subject, "")
	}
	subject := credentialID.ReplaceAllStringFunc(record.Subject, func(found string) string {
		_, id, _ := strings.Cut(found, " ")
		return "for " + cmp.Or(names[id], "a credential that has ended")
	})
	return strings.TrimSpace(digest.ReplaceAllString(bareID.ReplaceAllString(subject, ""), "$1…"))
}
