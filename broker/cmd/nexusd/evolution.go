package main

import (
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/api"
)

func evolutionCommand(*api.Client) *cobra.Command { return group("evolution", "") }
