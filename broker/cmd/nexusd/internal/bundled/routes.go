package bundled

import (
	"reflect"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/transport/openapi"
	"github.com/nexusd/nexusd/plugins/evolution"
	"github.com/nexusd/nexusd/plugins/live"
	"github.com/nexusd/nexusd/plugins/notes"
	"github.com/nexusd/nexusd/plugins/recall"
	"github.com/nexusd/nexusd/plugins/vector"
	"github.com/nexusd/nexusd/plugins/workflow"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// Operations describes the owner's routes of the bundled plugins. A test holds it to them.
func Operations() broker.Operations {
	return broker.Operations{
		"live": liveOperations(),
		"recall": {
			{
				Route: "POST " + recall.ImportPath, ID: "importDocuments", Summary: "Write a batch of files",
				Body: recall.Batch{}, Answer: recall.ImportAnswer{},
			},
			{
				Route: "POST " + recall.ExportPath, ID: "exportDocuments", Summary: "Read a page of all documents",
				Body: recall.ExportRequest{}, Answer: recall.Batch{},
			},
			{
				Route: "POST " + recall.PurgePath, ID: "purgeDocuments",
				Summary: "Erase a document or a folder, with its history", Body: recall.PurgeRequest{},
				Required: []string{"path"}, Answer: recall.Purged{},
			},
		},
		"vector": {
			{
				Route: "GET " + vector.StatusPath, ID: "getVectorStatus", Summary: "Show the state of each source",
				Answer: vector.Overview{},
			},
			{
				Route: "POST " + vector.TestPath, ID: "testEmbeddings", Summary: "Make one tiny call to the endpoint",
				Answer: vector.TestResult{},
			},
			{
				Route: "POST " + vector.RebuildPath, ID: "rebuildVectors",
				Summary: "Delete the vectors and embed again", Body: vectors.RebuildRequest{},
				Answer: vector.Overview{},
			},
		},
		"workflow": {
			{
				Route: "POST /v1/workflow/import", ID: "importTemplate", Summary: "Import one version of a template",
				Body: workflow.ImportRequest{}, Required: []string{"template"}, Answer: workflow.ImportAnswer{},
			},
		},
		"notes": {
			{
				Route: "POST /v1/notes/identity", ID: "revealNotesIdentity", Summary: "Reveal the notes' own age key",
				Answer: notes.Identity{},
			},
			{
				Route: "POST /v1/notes/import", ID: "importNote", Summary: "Import one note",
				Body: notes.ImportRequest{}, Required: []string{"path", "content"}, Answer: notes.ImportAnswer{},
			},
			{
				Route: "POST /v1/notes/export", ID: "exportNotes", Summary: "Export all notes, encrypted",
				Body: notes.ExportRequest{}, Answer: openapi.Bytes{},
			},
		},
		"evolution": {
			{
				Route: "POST " + evolution.QueryPath, ID: "queryLessons", Summary: "List the records that match",
				Body: evolution.Query{}, Answer: evolution.Listing{},
			},
			{
				Route: "GET " + evolution.RecordPath + "{id}", ID: "getLesson",
				Summary: "Show a record, with its evidence", Answer: evolution.Record{},
			},
			{
				Route: "DELETE " + evolution.RecordPath + "{id}", ID: "removeLesson", Summary: "Remove a record",
				Answer: map[string]string{},
			},
			{
				Route: "POST " + evolution.ImportPath, ID: "importLesson", Summary: "Import one record",
				Body: evolution.ImportRequest{}, Required: []string{"record"}, Answer: evolution.Imported{},
			},
			{
				Route: "POST " + evolution.TestPath, ID: "testEvolutionModel",
				Summary: "Make one tiny call to the model", Answer: evolution.TestResult{},
			},
			{
				Route: "POST " + evolution.RunsPath, ID: "runEvolution", Summary: "Run Stage 3 now",
				Answer: evolution.Run{},
			},
			{
				Route: "GET " + evolution.RunsPath, ID: "listEvolutionRuns",
				Summary: "Show the schedule and the latest runs", Answer: evolution.History{},
			},
		},
	}
}

// member is an object that holds value under name.
func member(name string, value any) any {
	field := reflect.StructField{
		Name: "Value", Type: reflect.TypeOf(value), Tag: reflect.StructTag(`json:"` + name + `"`),
	}
	return reflect.Zero(reflect.StructOf([]reflect.StructField{field})).Interface()
}

func liveOperations() []openapi.Operation {
	const agent, secret, thread = live.AgentsPath + "/{agent}", live.VaultPath + "/{name...}", live.ThreadsPath +
		"/{thread}"
	return []openapi.Operation{
		{
			Route: "GET " + live.AgentsPath, ID: "listAgents", Summary: "List the agents",
			Answer: member("agents", []live.Agent{}),
		},
		{
			Route: "POST " + live.AgentsPath, ID: "createAgent", Summary: "Make an agent, whose key is shown only now",
			Body: member("name", ""), Required: []string{"name"}, Answer: live.Invitation{},
		},
		{
			Route: "POST " + agent + "/key", ID: "rekeyAgent", Summary: "Replace an agent's key",
			Answer: live.Invitation{},
		},
		{Route: "DELETE " + agent, ID: "revokeAgent", Summary: "End an agent, by name or id", Answer: live.Agent{}},
		{
			Route: "GET " + live.VaultPath, ID: "listVault", Summary: "List the vault's entries, without their values",
			Answer: member("entries", []live.VaultEntry{}),
		},
		{
			Route: "PUT " + secret, ID: "setVaultEntry", Summary: "Set an entry's value, or who may use it",
			Body: live.VaultChange{}, Answer: live.VaultEntry{},
		},
		{Route: "DELETE " + secret, ID: "removeVaultEntry", Summary: "Delete an entry", Answer: live.VaultEntry{}},
		{
			Route: "GET " + live.ThreadsPath, ID: "listThreads", Summary: "List the threads",
			Answer: member("threads", []live.Thread{}),
		},
		{
			Route: "POST " + live.ThreadsPath, ID: "createGroup", Summary: "Make a group", Body: live.NewGroup{},
			Required: []string{"name", "agents"}, Answer: live.Thread{},
		},
		{Route: "GET " + thread, ID: "getThread", Summary: "Show a thread", Answer: live.Thread{}},
		{Route: "DELETE " + thread, ID: "deleteThread", Summary: "Delete a thread", Answer: live.Thread{}},
		{Route: "GET " + thread + "/messages", ID: "listMessages", Summary: "Read a page of messages, oldest first",
			Answer: live.Page{}, Params: []openapi.Param{
				{Name: "before", Type: "integer"}, {Name: "after", Type: "integer"},
				{Name: "limit", Type: "integer", Description: "Up to 200; the default is 50."},
			}},
		{
			Route: "POST " + thread + "/read", ID: "markRead", Summary: "Mark a thread as read, through a message's id",
			Body: member("through", 0), Answer: live.Thread{},
		},
		{
			Route: "POST " + live.MessagesPath, ID: "sendMessage", Summary: "Send a message as the owner",
			Body: live.Draft{}, Required: []string{"text"}, Answer: live.Receipt{},
		},
		{Route: "GET " + live.ChangesPath, ID: "awaitChatChange", Summary: "Wait for anything to change",
			Answer: member("version", ""), Params: []openapi.Param{
				{Name: "version", Description: "That of an earlier answer."},
				{Name: "wait", Type: "number", Description: "Seconds."},
			}},
	}
}
