package bundled

import (
	"io"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/plugins/evolution"
	"github.com/nexusd/nexusd/plugins/live"
	"github.com/nexusd/nexusd/plugins/notes"
	"github.com/nexusd/nexusd/plugins/recall"
	"github.com/nexusd/nexusd/plugins/vector"
	"github.com/nexusd/nexusd/plugins/workflow"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// Operations lists the owner's routes of the bundled plugins. A test holds it to what the plugins serve.
func Operations() broker.Operations {
	return broker.Operations{
		"live": {
			listAgents, createAgent, rekeyAgent, revokeAgent, listVault, setVaultEntry, removeVaultEntry,
			listThreads, createGroup, getThread, deleteThread, listMessages, markRead, sendMessage, awaitChatChange,
		},
		"recall":   {importDocuments, exportDocuments, purgeDocuments},
		"vector":   {getVectorStatus, testEmbeddings, rebuildVectors},
		"workflow": {importTemplate},
		"notes":    {revealNotesIdentity, importNote, exportAllNotes},
		"evolution": {
			queryLessons, getLesson, removeLesson, importLesson, testEvolutionModel, runEvolution, listEvolutionRuns,
		},
	}
}

var (
	importDocuments = api.Route[recall.Batch, recall.ImportAnswer]{
		Pattern: "POST " + recall.ImportPath, ID: "importDocuments", Summary: "Write a batch of files",
	}
	exportDocuments = api.Route[recall.ExportRequest, recall.Batch]{
		Pattern: "POST " + recall.ExportPath, ID: "exportDocuments", Summary: "Read a page of all documents",
	}
	purgeDocuments = api.Route[recall.PurgeRequest, recall.Purged]{
		Pattern: "POST " + recall.PurgePath, ID: "purgeDocuments",
		Summary: "Erase a document or a folder, with its history", Required: []string{"path"},
	}

	getVectorStatus = api.Route[api.None, vector.Overview]{
		Pattern: "GET " + vector.StatusPath, ID: "getVectorStatus", Summary: "Show the state of each source",
	}
	testEmbeddings = api.Route[api.None, vector.TestResult]{
		Pattern: "POST " + vector.TestPath, ID: "testEmbeddings", Summary: "Make one tiny call to the endpoint",
	}
	rebuildVectors = api.Route[vectors.RebuildRequest, vector.Overview]{
		Pattern: "POST " + vector.RebuildPath, ID: "rebuildVectors", Summary: "Delete the vectors and embed again",
	}

	importTemplate = api.Route[workflow.ImportRequest, workflow.ImportAnswer]{
		Pattern: "POST /v1/workflow/import", ID: "importTemplate", Summary: "Import one version of a template",
		Required: []string{"template"},
	}

	revealNotesIdentity = api.Route[api.None, notes.Identity]{
		Pattern: "POST /v1/notes/identity", ID: "revealNotesIdentity", Summary: "Reveal the notes' own age key",
	}
	importNote = api.Route[notes.ImportRequest, notes.ImportAnswer]{
		Pattern: "POST /v1/notes/import", ID: "importNote", Summary: "Import one note",
		Required: []string{"path", "content"},
	}
	exportAllNotes = api.Route[notes.ExportRequest, io.Reader]{
		Pattern: "POST /v1/notes/export", ID: "exportNotes", Summary: "Export all notes, encrypted",
	}

	queryLessons = api.Route[evolution.Query, evolution.Listing]{
		Pattern: "POST " + evolution.QueryPath, ID: "queryLessons", Summary: "List the records that match",
	}
	getLesson = api.Route[api.None, evolution.Record]{
		Pattern: "GET " + evolution.RecordPath + "{id}", ID: "getLesson", Summary: "Show a record, with its evidence",
	}
	removeLesson = api.Route[api.None, map[string]string]{
		Pattern: "DELETE " + evolution.RecordPath + "{id}", ID: "removeLesson", Summary: "Remove a record",
	}
	importLesson = api.Route[evolution.ImportRequest, evolution.Imported]{
		Pattern: "POST " + evolution.ImportPath, ID: "importLesson", Summary: "Import one record",
		Required: []string{"record"},
	}
	testEvolutionModel = api.Route[api.None, evolution.TestResult]{
		Pattern: "POST " + evolution.TestPath, ID: "testEvolutionModel", Summary: "Make one tiny call to the model",
	}
	runEvolution = api.Route[api.None, evolution.Run]{
		Pattern: "POST " + evolution.RunsPath, ID: "runEvolution", Summary: "Run Stage 3 now",
	}
	listEvolutionRuns = api.Route[api.None, evolution.History]{
		Pattern: "GET " + evolution.RunsPath, ID: "listEvolutionRuns", Summary: "Show the schedule and the latest runs",
	}
)

// These are aliases, because the description gives a named type a schema of its own.
type (
	agentList = struct {
		Agents []live.Agent `json:"agents"`
	}
	newAgent = struct {
		Name string `json:"name"`
	}
	vaultList = struct {
		Entries []live.VaultEntry `json:"entries"`
	}
	threadList = struct {
		Threads []live.Thread `json:"threads"`
	}
	readMark = struct {
		Through int64 `json:"through"`
	}
	chatVersion = struct {
		Version string `json:"version"`
	}
)

var (
	listAgents = api.Route[api.None, agentList]{
		Pattern: "GET " + live.AgentsPath, ID: "listAgents", Summary: "List the agents",
	}
	createAgent = api.Route[newAgent, live.Invitation]{
		Pattern: "POST " + live.AgentsPath, ID: "createAgent", Summary: "Make an agent, whose key is shown only now",
		Required: []string{"name"},
	}
	rekeyAgent = api.Route[api.None, live.Invitation]{
		Pattern: "POST " + live.AgentsPath + "/{agent}/key", ID: "rekeyAgent", Summary: "Replace an agent's key",
	}
	revokeAgent = api.Route[api.None, live.Agent]{
		Pattern: "DELETE " + live.AgentsPath + "/{agent}", ID: "revokeAgent", Summary: "End an agent, by name or id",
	}
	listVault = api.Route[api.None, vaultList]{
		Pattern: "GET " + live.VaultPath, ID: "listVault", Summary: "List the vault's entries, without their values",
	}
	setVaultEntry = api.Route[live.VaultChange, live.VaultEntry]{
		Pattern: "PUT " + live.VaultPath + "/{name...}", ID: "setVaultEntry",
		Summary: "Set an entry's value, or who may use it",
	}
	removeVaultEntry = api.Route[api.None, live.VaultEntry]{
		Pattern: "DELETE " + live.VaultPath + "/{name...}", ID: "removeVaultEntry", Summary: "Delete an entry",
	}
	listThreads = api.Route[api.None, threadList]{
		Pattern: "GET " + live.ThreadsPath, ID: "listThreads", Summary: "List the threads",
	}
	createGroup = api.Route[live.NewGroup, live.Thread]{
		Pattern: "POST " + live.ThreadsPath, ID: "createGroup", Summary: "Make a group",
		Required: []string{"name", "agents"},
	}
	getThread = api.Route[api.None, live.Thread]{
		Pattern: "GET " + live.ThreadsPath + "/{thread}", ID: "getThread", Summary: "Show a thread",
	}
	deleteThread = api.Route[api.None, live.Thread]{
		Pattern: "DELETE " + live.ThreadsPath + "/{thread}", ID: "deleteThread", Summary: "Delete a thread",
	}
	listMessages = api.Route[api.None, live.Page]{
		Pattern: "GET " + live.ThreadsPath + "/{thread}/messages", ID: "listMessages",
		Summary: "Read a page of messages, oldest first",
		Params: []api.Param{
			{Name: "before", Type: "integer"}, {Name: "after", Type: "integer"},
			{Name: "limit", Type: "integer", Description: "Up to 200; the default is 50."},
		},
	}
	markRead = api.Route[readMark, live.Thread]{
		Pattern: "POST " + live.ThreadsPath + "/{thread}/read", ID: "markRead",
		Summary: "Mark a thread as read, through a message's id",
	}
	sendMessage = api.Route[live.Draft, live.Receipt]{
		Pattern: "POST " + live.MessagesPath, ID: "sendMessage", Summary: "Send a message as the owner",
		Required: []string{"text"},
	}
	awaitChatChange = api.Route[api.None, chatVersion]{
		Pattern: "GET " + live.ChangesPath, ID: "awaitChatChange", Summary: "Wait for anything to change",
		Params: []api.Param{
			{Name: "version", Description: "That of an earlier answer."},
			{Name: "wait", Type: "number", Description: "Seconds."},
		},
	}
)
