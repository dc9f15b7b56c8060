// Package routes declares the owner's routes of the bundled plugins, for the commands and the OpenAPI description.
package routes

import (
	"io"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/plugins/evolution"
	"github.com/nexusd/nexusd/plugins/live"
	"github.com/nexusd/nexusd/plugins/notes"
	"github.com/nexusd/nexusd/plugins/notify"
	"github.com/nexusd/nexusd/plugins/recall"
	"github.com/nexusd/nexusd/plugins/vector"
	"github.com/nexusd/nexusd/plugins/workflow"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// Operations lists them by plugin. A test holds it to what the plugins serve.
func Operations() api.Routes {
	return api.Routes{
		"live": {
			ListAgents, CreateAgent, RekeyAgent, RevokeAgent, ListVault, SetVaultEntry, RemoveVaultEntry,
			ListThreads, CreateGroup, GetThread, DeleteThread, ListMessages, MarkRead, SendMessage, AwaitChatChange,
		},
		"notify":   {ListReceivers, AddReceiver, TestReceiver, RemoveReceiver},
		"recall":   {ImportDocuments, ExportDocuments, PurgeDocuments},
		"vector":   {GetVectorStatus, TestEmbeddings, RebuildVectors},
		"workflow": {ImportTemplate},
		"notes":    {RevealNotesIdentity, ImportNote, ExportNotes},
		"evolution": {
			QueryLessons, GetLesson, RemoveLesson, ImportLesson, TestEvolutionModel, RunEvolution, ListEvolutionRuns,
		},
	}
}

// The routes of recall, vector, workflow, notes and evolution.
var (
	ImportDocuments = api.Route[recall.Batch, recall.ImportAnswer]{
		Pattern: "POST " + recall.ImportPath, ID: "importDocuments", Summary: "Write a batch of files",
	}
	ExportDocuments = api.Route[recall.ExportRequest, recall.Batch]{
		Pattern: "POST " + recall.ExportPath, ID: "exportDocuments", Summary: "Read a page of all documents",
	}
	PurgeDocuments = api.Route[recall.PurgeRequest, recall.Purged]{
		Pattern: "POST " + recall.PurgePath, ID: "purgeDocuments",
		Summary: "Erase a document or a folder, with its history", Required: []string{"path"},
	}

	GetVectorStatus = api.Route[api.None, vector.Overview]{
		Pattern: "GET " + vector.StatusPath, ID: "getVectorStatus", Summary: "Show the state of each source",
	}
	TestEmbeddings = api.Route[api.None, vector.TestResult]{
		Pattern: "POST " + vector.TestPath, ID: "testEmbeddings", Summary: "Make one tiny call to the endpoint",
	}
	RebuildVectors = api.Route[vectors.RebuildRequest, vector.Overview]{
		Pattern: "POST " + vector.RebuildPath, ID: "rebuildVectors", Summary: "Delete the vectors and embed again",
	}

	ImportTemplate = api.Route[workflow.ImportRequest, workflow.ImportAnswer]{
		Pattern: "POST /v1/workflow/import", ID: "importTemplate", Summary: "Import one version of a template",
		Required: []string{"template"},
	}

	RevealNotesIdentity = api.Route[api.None, notes.Identity]{
		Pattern: "POST /v1/notes/identity", ID: "revealNotesIdentity", Summary: "Reveal the notes' own age key",
	}
	ImportNote = api.Route[notes.ImportRequest, notes.ImportAnswer]{
		Pattern: "POST /v1/notes/import", ID: "importNote", Summary: "Import one note",
		Required: []string{"path", "content"},
	}
	ExportNotes = api.Route[notes.ExportRequest, io.Reader]{
		Pattern: "POST /v1/notes/export", ID: "exportNotes", Summary: "Export all notes, encrypted",
	}

	QueryLessons = api.Route[evolution.Query, evolution.Listing]{
		Pattern: "POST " + evolution.QueryPath, ID: "queryLessons", Summary: "List the records that match",
	}
	GetLesson = api.Route[api.None, evolution.Record]{
		Pattern: "GET " + evolution.RecordPath + "{id}", ID: "getLesson", Summary: "Show a record, with its evidence",
	}
	RemoveLesson = api.Route[api.None, map[string]string]{
		Pattern: "DELETE " + evolution.RecordPath + "{id}", ID: "removeLesson", Summary: "Remove a record",
	}
	ImportLesson = api.Route[evolution.ImportRequest, evolution.Imported]{
		Pattern: "POST " + evolution.ImportPath, ID: "importLesson", Summary: "Import one record",
		Required: []string{"record"},
	}
	TestEvolutionModel = api.Route[api.None, evolution.TestResult]{
		Pattern: "POST " + evolution.TestPath, ID: "testEvolutionModel", Summary: "Make one tiny call to the model",
	}
	RunEvolution = api.Route[api.None, evolution.Run]{
		Pattern: "POST " + evolution.RunsPath, ID: "runEvolution", Summary: "Run Stage 3 now",
	}
	ListEvolutionRuns = api.Route[api.None, evolution.History]{
		Pattern: "GET " + evolution.RunsPath, ID: "listEvolutionRuns", Summary: "Show the schedule and the latest runs",
	}
)

// The bodies of live's routes. They are aliases, because OpenAPI would give a named type a schema of its own.
//
//nolint:revive // one comment serves them all
type (
	AgentList = struct {
		Agents []live.Agent `json:"agents"`
	}
	NewAgent = struct {
		Name string `json:"name"`
	}
	VaultList = struct {
		Entries []live.VaultEntry `json:"entries"`
	}
	ThreadList = struct {
		Threads []live.Thread `json:"threads"`
	}
	ReadMark = struct {
		Through int64 `json:"through"`
	}
	ChatVersion = struct {
		Version string `json:"version"`
	}
)

// The routes of live.
var (
	ListAgents = api.Route[api.None, AgentList]{
		Pattern: "GET " + live.AgentsPath, ID: "listAgents", Summary: "List the agents",
	}
	CreateAgent = api.Route[NewAgent, live.Invitation]{
		Pattern: "POST " + live.AgentsPath, ID: "createAgent", Summary: "Make an agent, whose key is shown only now",
		Required: []string{"name"},
	}
	RekeyAgent = api.Route[api.None, live.Invitation]{
		Pattern: "POST " + live.AgentsPath + "/{agent}/key", ID: "rekeyAgent", Summary: "Replace an agent's key",
	}
	RevokeAgent = api.Route[api.None, live.Agent]{
		Pattern: "DELETE " + live.AgentsPath + "/{agent}", ID: "revokeAgent", Summary: "End an agent, by name or id",
	}
	ListVault = api.Route[api.None, VaultList]{
		Pattern: "GET " + live.VaultPath, ID: "listVault", Summary: "List the vault's entries, without their values",
	}
	SetVaultEntry = api.Route[live.VaultChange, live.VaultEntry]{
		Pattern: "PUT " + live.VaultPath + "/{name...}", ID: "setVaultEntry",
		Summary: "Set an entry's value, or who may use it",
	}
	RemoveVaultEntry = api.Route[api.None, live.VaultEntry]{
		Pattern: "DELETE " + live.VaultPath + "/{name...}", ID: "removeVaultEntry", Summary: "Delete an entry",
	}
	ListThreads = api.Route[api.None, ThreadList]{
		Pattern: "GET " + live.ThreadsPath, ID: "listThreads", Summary: "List the threads",
	}
	CreateGroup = api.Route[live.NewGroup, live.Thread]{
		Pattern: "POST " + live.ThreadsPath, ID: "createGroup", Summary: "Make a group",
		Required: []string{"name", "agents"},
	}
	GetThread = api.Route[api.None, live.Thread]{
		Pattern: "GET " + live.ThreadsPath + "/{thread}", ID: "getThread", Summary: "Show a thread",
	}
	DeleteThread = api.Route[api.None, live.Thread]{
		Pattern: "DELETE " + live.ThreadsPath + "/{thread}", ID: "deleteThread", Summary: "Delete a thread",
	}
	ListMessages = api.Route[api.None, live.Page]{
		Pattern: "GET " + live.ThreadsPath + "/{thread}/messages", ID: "listMessages",
		Summary: "Read a page of messages, oldest first",
		Params: []api.Param{
			{Name: "before", Type: "integer"}, {Name: "after", Type: "integer"},
			{Name: "limit", Type: "integer", Description: "Up to 200; the default is 50."},
		},
	}
	MarkRead = api.Route[ReadMark, live.Thread]{
		Pattern: "POST " + live.ThreadsPath + "/{thread}/read", ID: "markRead",
		Summary: "Mark a thread as read, through a message's id",
	}
	SendMessage = api.Route[live.Draft, live.Receipt]{
		Pattern: "POST " + live.MessagesPath, ID: "sendMessage", Summary: "Send a message as the owner",
		Required: []string{"text"},
	}
	AwaitChatChange = api.Route[api.None, ChatVersion]{
		Pattern: "GET " + live.ChangesPath, ID: "awaitChatChange", Summary: "Wait for anything to change",
		Params: []api.Param{
			{Name: "version", Description: "That of an earlier answer."},
			{Name: "wait", Type: "number", Description: "Seconds."},
		},
	}
)

// The routes of notify.
var (
	ListReceivers = api.Route[api.None, notify.ReceiverList]{
		Pattern: "GET " + notify.ReceiversPath, ID: "listReceivers",
		Summary: "List the receivers, without their URLs, and the types of event",
	}
	AddReceiver = api.Route[notify.NewReceiver, notify.AddedReceiver]{
		Pattern: "POST " + notify.ReceiversPath, ID: "addReceiver",
		Summary: "Add a receiver; a webhook's secret is shown only now", Required: []string{"name"},
	}
	TestReceiver = api.Route[api.None, notify.TestResult]{
		Pattern: "POST " + notify.ReceiversPath + "/{receiver}/test", ID: "testReceiver", Summary: "Send a test notice",
	}
	RemoveReceiver = api.Route[api.None, notify.Receiver]{
		Pattern: "DELETE " + notify.ReceiversPath + "/{receiver}", ID: "removeReceiver",
		Summary: "Delete a receiver, by name or id",
	}
)
