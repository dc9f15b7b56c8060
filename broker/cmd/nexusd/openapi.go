package main

import (
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink/cmdkit"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/openapi"
	"github.com/nexusd/nexusd/plugins/evolution"
	"github.com/nexusd/nexusd/plugins/notes"
	"github.com/nexusd/nexusd/plugins/recall"
	"github.com/nexusd/nexusd/plugins/vector"
	"github.com/nexusd/nexusd/plugins/workflow"
	"github.com/nexusd/nexusd/sdk/vectors"
)

func openAPICommand() *cobra.Command {
	return &cobra.Command{
		Use: "openapi", Short: "Print the OpenAPI description of /v1", Args: cmdkit.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := cmd.OutOrStdout().Write(broker.OpenAPI(bundledOperations()))
			return err
		},
	}
}

// bundledOperations describes the owner's routes of the bundled plugins. A test holds it to them.
func bundledOperations() broker.Operations {
	return broker.Operations{
		"recall": {
			{Route: "POST " + recall.ImportPath, ID: "importDocuments", Summary: "Write a batch of files", Body: recall.Batch{}, Answer: recall.ImportAnswer{}},
			{Route: "POST " + recall.ExportPath, ID: "exportDocuments", Summary: "Read a page of all documents", Body: recall.ExportRequest{}, Answer: recall.Batch{}},
			{Route: "POST " + recall.PurgePath, ID: "purgeDocuments", Summary: "Erase a document or a folder, with its history", Body: recall.PurgeRequest{}, Required: []string{"path"}, Answer: recall.Purged{}},
		},
		"vector": {
			{Route: "GET " + vector.StatusPath, ID: "getVectorStatus", Summary: "Show the state of each source", Answer: vector.Overview{}},
			{Route: "POST " + vector.TestPath, ID: "testEmbeddings", Summary: "Make one tiny call to the endpoint", Answer: vector.TestResult{}},
			{Route: "POST " + vector.RebuildPath, ID: "rebuildVectors", Summary: "Delete the vectors and embed again", Body: vectors.RebuildRequest{}, Answer: vector.Overview{}},
		},
		"workflow": {
			{Route: "POST /v1/workflow/import", ID: "importTemplate", Summary: "Import one version of a template", Body: workflow.ImportRequest{}, Required: []string{"template"}, Answer: workflow.ImportAnswer{}},
		},
		"notes": {
			{Route: "POST /v1/notes/identity", ID: "revealNotesIdentity", Summary: "Reveal the notes' own age key", Answer: notes.Identity{}},
			{Route: "POST /v1/notes/import", ID: "importNote", Summary: "Import one note", Body: notes.ImportRequest{}, Required: []string{"path", "content"}, Answer: notes.ImportAnswer{}},
			{Route: "POST /v1/notes/export", ID: "exportNotes", Summary: "Export all notes, encrypted", Body: notes.ExportRequest{}, Answer: openapi.Bytes{}},
		},
		"evolution": {
			{Route: "POST " + evolution.QueryPath, ID: "queryLessons", Summary: "List the records that match", Body: evolution.Query{}, Answer: evolution.Listing{}},
			{Route: "GET " + evolution.RecordPath + "{id}", ID: "getLesson", Summary: "Show a record, with its evidence", Answer: evolution.Record{}},
			{Route: "DELETE " + evolution.RecordPath + "{id}", ID: "removeLesson", Summary: "Remove a record", Answer: map[string]string{}},
			{Route: "POST " + evolution.ImportPath, ID: "importLesson", Summary: "Import one record", Body: evolution.ImportRequest{}, Required: []string{"record"}, Answer: evolution.Imported{}},
			{Route: "POST " + evolution.TestPath, ID: "testEvolutionModel", Summary: "Make one tiny call to the model", Answer: evolution.TestResult{}},
			{Route: "POST " + evolution.RunsPath, ID: "runEvolution", Summary: "Run Stage 3 now", Answer: evolution.Run{}},
			{Route: "GET " + evolution.RunsPath, ID: "listEvolutionRuns", Summary: "Show the schedule and the latest runs", Answer: evolution.History{}},
		},
	}
}
